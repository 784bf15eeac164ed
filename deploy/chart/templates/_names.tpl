{{/* Templates of one tier take (dict "root" $ "tier" NAME). */}}

{{/* All that the tiers must agree on, and what makes decoders another kind of workload. */}}
{{- define "tilewire.revision" -}}
{{- $spansNodes := gt (int .Values.decoder.nodes) 1 }}
{{- $protocol := index .Chart.Annotations "tilewire/protocol" }}
{{- $model := .Values.model }}
{{- $weights := list $model.name $model.revision $model.lora $model.loadFormat | compact }}
{{- list $weights $spansNodes $protocol | toJson | sha256sum | trunc 6 }}
{{- end }}

{{- define "tilewire.name" -}}
{{ .root.Release.Name }}-{{ .tier }}-{{ include "tilewire.revision" .root }}
{{- end }}

{{/* Not the workload's name, which a LeaderWorkerSet takes for a Service of its own. */}}
{{- define "tilewire.serviceName" -}}
{{ .root.Release.Name }}-{{ .tier }}s-{{ include "tilewire.revision" .root }}
{{- end }}

{{- define "tilewire.servedModelName" -}}
{{ .Values.servedModelName | default .Values.model.name }}
{{- end }}

{{- define "tilewire.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.version | default .Chart.AppVersion }}
{{- end }}

{{- define "tilewire.kind" -}}
{{- if and (eq .tier "decoder") (gt (int .root.Values.decoder.nodes) 1) -}}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
{{- else -}}
apiVersion: apps/v1
kind: Deployment
{{- end }}
{{- end }}

{{- define "tilewire.releaseLabels" -}}
app.kubernetes.io/name: tilewire
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Of any revision. */}}
{{- define "tilewire.tierLabels" -}}
{{ include "tilewire.releaseLabels" .root }}
app.kubernetes.io/component: {{ .tier }}
{{- end }}

{{- define "tilewire.labels" -}}
{{ include "tilewire.tierLabels" . }}
tilewire/revision: {{ include "tilewire.revision" .root | quote }}
{{- end }}

{{- define "tilewire.customKinds" -}}
{{- $keda := ternary "keda.sh/v1alpha1 ScaledObject" "" (eq .Values.autoscaling.mode "keda") }}
{{- $groups := ternary "leaderworkerset.x-k8s.io/v1 LeaderWorkerSet" "" (gt (int .Values.decoder.nodes) 1) }}
{{- list $keda $groups | compact | join "," }}
{{- end }}

{{- define "tilewire.metadata" -}}
metadata:
  name: {{ .name | default (include "tilewire.name" .) }}
  labels: {{- include "tilewire.labels" . | nindent 4 }}
  annotations:
    # Argo CD cannot look up the old revision; this has it go once the new one is healthy.
    argocd.argoproj.io/sync-options: PruneLast=true
    tilewire/served-model-name: {{ include "tilewire.servedModelName" .root | quote }}
    {{- with include "tilewire.customKinds" .root }}
    tilewire/custom-kinds: {{ quote . }}
    {{- end }}
{{- end }}
