{{- /* What the schema cannot say. */}}
{{- if not .Values.model.name }}
{{- fail "name the model: --set model.name=OpenGVLab/InternVL3-8B" }}
{{- end }}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,31}$" .Release.Name) }}
{{- fail "the release's name goes into those of Services and pods; use at most 32 letters, digits and dashes, and begin with a letter" }}
{{- end }}
{{- if and .Values.model.revision (hasPrefix "/" .Values.model.name) }}
{{- fail "model.revision is a commit of the hub, but model.name is a folder; leave it empty" }}
{{- end }}
{{- $hasVolume := or .Values.modelCache.claim .Values.modelCache.size }}
{{- if and (or .Values.model.lora (hasPrefix "/" .Values.model.name)) (not $hasVolume) }}
{{- fail "a model or an adapter under /models needs the volume that holds it; set modelCache.claim" }}
{{- end }}
{{- if and .Values.modelCache.claim .Values.modelCache.size }}
{{- fail "modelCache.claim names your volume and modelCache.size makes one; set only one" }}
{{- end }}
{{- with .Values.decoder }}
{{- if mod .tensorParallelSize .nodes }}
{{- fail (printf "decoder.nodes (%v) must divide decoder.tensorParallelSize (%v)" .nodes .tensorParallelSize) }}
{{- end }}
{{- end }}
{{- if and (ne .Values.autoscaling.mode "none") (not .Values.monitoring.enabled) }}
{{- fail "autoscaling reads what Prometheus scrapes; set monitoring.enabled=true" }}
{{- end }}
{{- if and (eq .Values.autoscaling.mode "keda") (not .Values.autoscaling.prometheus) }}
{{- fail "KEDA needs Prometheus's URL; set autoscaling.prometheus" }}
{{- end }}
{{- $resources := .Values.gateway.resources }}
{{- if and (ne .Values.autoscaling.mode "none") (not (or (($resources).requests).cpu (($resources).limits).cpu)) }}
{{- fail "gateways scale on their share of the CPU that they request; set gateway.resources.requests.cpu" }}
{{- end }}

{{- range $tier := list "gateway" "encoder" "decoder" }}
{{- $own := index $.Values $tier }}
{{- if and (ne $.Values.autoscaling.mode "none") (gt (int $own.replicas) (int $own.autoscaling.maxReplicas)) }}
{{- fail (printf "%s.replicas (%v) is over %s.autoscaling.maxReplicas (%v); raise that" $tier $own.replicas $tier $own.autoscaling.maxReplicas) }}
{{- end }}
{{- range $kind, $amounts := $own.resources }}
{{- if hasKey $amounts (toString $own.gpuResource) }}
{{- fail (printf "the chart asks for one GPU for each rank; take %s out of %s.resources.%s" $own.gpuResource $tier $kind) }}
{{- end }}
{{- end }}
{{- end }}
