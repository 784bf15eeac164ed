{{- if .Values.monitoring.enabled }}
{{- $labels := merge (include "tilewire.releaseLabels" . | fromYaml) (.Values.monitoring.labels | default dict) }}
{{- $own := dict "namespace" .Release.Namespace "service" (print .Release.Name "-metrics") }}
{{- $pods := include "tilewire.pods" . -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ quote .Release.Name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "tilewire.tierLabels" (dict "root" . "tier" "metrics") | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.monitoring.interval }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ quote .Release.Name }}
  labels: {{ toJson $labels }}
spec:
  groups:
    - name: tilewire.scaling
      interval: {{ .Values.monitoring.interval }}
      rules:
        {{- range include "tilewire.signals" . | fromYaml }}
        {{- range $name, $signal := . }}
        - {record: {{ quote $name }}, expr: {{ quote $signal.query }}, labels: {{ toJson $own }}}
        {{- end }}
        {{- end }}
    - name: tilewire.alerts
      rules:
        {{- $alerts := .Files.Get "files/alerts.yaml" | replace "$pods" $pods }}
        {{- $alerts = replace "$slow" (float64 .Values.monitoring.slowFirstTokenSeconds | toJson) $alerts }}
        {{- range $name, $alert := fromYaml $alerts }}
        - alert: {{ $name }}
          expr: {{ quote $alert.expr }}
          for: {{ $alert.for }}
          labels: {{ merge (dict "severity" $alert.severity) $own | toJson }}
          annotations: {summary: {{ quote $alert.summary }}}
        {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  {{ .Release.Namespace }}-{{ .Release.Name }}.json: {{ include "tilewire.dashboard" . | fromYaml | toJson | quote }}
{{- end }}
