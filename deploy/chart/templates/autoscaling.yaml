{{- $mode := .Values.autoscaling.mode }}
{{- $signals := include "tilewire.signals" . | fromYaml }}
{{- range $tier := ternary list (list "gateway" "encoder" "decoder") (eq $mode "none") }}
{{- $of := dict "root" $ "tier" $tier }}
{{- $own := index $.Values $tier }}
{{- $target := set (include "tilewire.kind" $of | fromYaml) "name" (include "tilewire.name" $of) }}
---
{{- if and (eq $mode "keda") (ne $tier "gateway") }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "tilewire.metadata" $of }}
spec:
  scaleTargetRef: {{ toJson $target }}
  minReplicaCount: {{ $own.replicas }}
  maxReplicaCount: {{ $own.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- include "tilewire.scalingBehavior" $ | nindent 8 }}
  triggers:
    {{- range index $signals $tier }}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $.Values.autoscaling.prometheus }}
        query: {{ quote .query }}
        threshold: {{ quote .target }}
    {{- end }}
{{- else }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "tilewire.metadata" $of }}
spec:
  scaleTargetRef: {{ toJson $target }}
  minReplicas: {{ $own.replicas }}
  maxReplicas: {{ $own.autoscaling.maxReplicas }}
  {{- if eq $tier "gateway" }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $own.autoscaling.cpuPercent }}}
  {{- else }}
  behavior: {{- include "tilewire.scalingBehavior" $ | nindent 4 }}
  metrics:
    {{- range $name, $signal := index $signals $tier }}
    - type: External
      external:
        metric:
          name: {{ $name }}
          selector:
            matchLabels: {service: {{ $.Release.Name }}-metrics}
        target: {type: AverageValue, averageValue: {{ quote $signal.target }}}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
