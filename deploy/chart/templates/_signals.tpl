{{/* A PromQL selector for all pods of this release. */}}
{{- define "tilewire.pods" -}}
namespace="{{ .Release.Namespace }}",service="{{ .Release.Name }}-metrics"
{{- end }}

{{/*
What workers scale on: a tier gets query / target replicas. Queries span all revisions, so a new
one grows to the load before it takes over.
*/}}
{{- define "tilewire.signals" -}}
{{- $over := printf "{%s}[%s]" (include "tilewire.pods" .) .Values.autoscaling.window }}
encoder:
  tilewire:encoder_backlog_tiles:
    target: {{ toJson .Values.encoder.autoscaling.backlogTiles | quote }}
    query: 'sum(avg_over_time(tilewire_encoder_queued_tiles{{ $over }}))'
decoder:
  tilewire:decoder_backlog_tokens:
    target: {{ toJson .Values.decoder.autoscaling.backlogTokens | quote }}
    query: >-
      sum(avg_over_time(tilewire_decoder_queued_tokens{{ $over }}))
      - sum(avg_over_time(tilewire_decoder_tokens_waiting_for_tiles{{ $over }}))
  tilewire:decoder_kv_usage:
    target: {{ float64 .Values.decoder.autoscaling.kvUsage | toJson | quote }}
    query: 'sum(avg_over_time(tilewire_decoder_kv_usage_ratio{{ $over }}))'
{{- end }}

{{- define "tilewire.scalingBehavior" -}}
scaleUp:
  stabilizationWindowSeconds: 0
  # A backlog lasts until new replicas have loaded, and must not be answered again meanwhile.
  policies: [{type: Percent, value: 100, periodSeconds: 300}]
scaleDown:
  stabilizationWindowSeconds: {{ .Values.autoscaling.scaleDownSeconds }}
  # An empty backlog does not say how many replicas are spare.
  policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
