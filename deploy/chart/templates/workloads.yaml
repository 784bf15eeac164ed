{{- range $tier := list "gateway" "encoder" "decoder" }}
{{- $of := dict "root" $ "tier" $tier }}
{{- $own := index $.Values $tier }}
---
{{ include "tilewire.kind" $of }}
{{ include "tilewire.metadata" $of }}
spec:
  {{- if eq $.Values.autoscaling.mode "none" }}
  replicas: {{ $own.replicas }}
  {{- else }}
  {{- include "tilewire.liveReplicas" $of | nindent 2 }}
  {{- end }}
  {{- if gt (int $own.nodes) 1 }}
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxSurge: {{ $own.maxSurge }}, maxUnavailable: {{ ternary 1 0 (empty $own.maxSurge) }}}
  leaderWorkerTemplate:
    size: {{ $own.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "tilewire.pod" $of | nindent 6 }}
    workerTemplate: {{- include "tilewire.pod" (merge (dict "follower" true) $of) | nindent 6 }}
  {{- else }}
  progressDeadlineSeconds: {{ add $.Values.timeouts.start 600 }}
  strategy:
    rollingUpdate: {maxSurge: {{ $own.maxSurge }}, maxUnavailable: {{ ternary 1 0 (empty $own.maxSurge) }}}
  selector:
    matchLabels: {{- include "tilewire.labels" $of | nindent 6 }}
  template: {{- include "tilewire.pod" $of | nindent 4 }}
  {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "tilewire.metadata" $of }}
spec:
  maxUnavailable: {{ $own.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tilewire.labels" $of | nindent 6 }}
{{- end }}
