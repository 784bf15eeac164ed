{{/* Flags that follow from other values. */}}
{{- define "tilewire.ownFlags" -}}
{{- $values := .root.Values }}
grpc-port: 50051
metrics-port: 9090
load-format: {{ $values.model.loadFormat }}
lora: {{ $values.model.lora | quote }}
drain-timeout: {{ $values.timeouts.drain }}
tier-certfile: {{ and $values.secrets.tierTls "/secrets/tier-tls/tls.crt" | quote }}
tier-keyfile: {{ and $values.secrets.tierTls "/secrets/tier-tls/tls.key" | quote }}
tier-ca-certs: {{ and $values.secrets.tierTls "/secrets/tier-tls/ca.crt" | quote }}
{{- if ne .tier "encoder" }}
encoder: {{ include "tilewire.discovery" (dict "root" .root "tier" "encoder") }}
{{- end }}
{{- if eq .tier "gateway" }}
port: 8000
decoder: {{ include "tilewire.discovery" (dict "root" .root "tier" "decoder") }}
served-model-name: {{ include "tilewire.servedModelName" .root | quote }}
api-key-file: {{ and $values.secrets.apiKeys "/secrets/api-keys/keys" | quote }}
ssl-certfile: {{ and $values.secrets.tls "/secrets/tls/tls.crt" | quote }}
ssl-keyfile: {{ and $values.secrets.tls "/secrets/tls/tls.key" | quote }}
{{- else }}
device: {{ (index $values .tier).device }}
step-timeout: {{ $values.timeouts.step }}
{{- end }}
{{- if eq .tier "decoder" }}
tensor-parallel-size: {{ $values.decoder.tensorParallelSize }}
{{- end }}
{{- end }}

{{- define "tilewire.discovery" -}}
dns:{{ include "tilewire.serviceName" . }}.{{ .root.Release.Namespace }}:50051
{{- end }}

{{- define "tilewire.args" -}}
{{- $model := .root.Values.model }}
{{- $args := list .tier (list $model.name $model.revision | compact | join "@") }}
{{- $flags := dict "host" "0.0.0.0" "log-format" "json" }}
{{- $flags = mergeOverwrite $flags ((index .root.Values .tier).flags | default dict) }}
{{- range $name, $value := mergeOverwrite $flags (include "tilewire.ownFlags" . | fromYaml) }}
  {{- range $item := kindIs "slice" $value | ternary $value (list $value) }}
    {{- if kindIs "bool" $item }}
      {{- $args = append $args (ternary (print "--" $name) "" $item) }}
    {{- else if has (kindOf $item) (list "int64" "float64") }}
      {{- /* toJson, since a large number would otherwise get an exponent */}}
      {{- $args = append $args (printf "--%s=%s" $name (toJson $item)) }}
    {{- else if $item }}
      {{- $args = append $args (printf "--%s=%s" $name $item) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range compact $args }}
- {{ replace "$" "$$" . | quote }}  {{- /* or Kubernetes would expand $(NAME) in users' text */}}
{{- end }}
{{- if and (eq .tier "decoder") (gt (int .root.Values.decoder.nodes) 1) }}
- --nnodes={{ .root.Values.decoder.nodes }}
- --node-rank=$(LWS_WORKER_INDEX)
- --master-addr=$(LWS_LEADER_ADDRESS)
{{- end }}
{{- end }}

{{- define "tilewire.ranksInPod" -}}
{{ eq .tier "decoder" | ternary (div .root.Values.decoder.tensorParallelSize .root.Values.decoder.nodes) 1 }}
{{- end }}

{{- define "tilewire.env" -}}
{{- $own := index .root.Values .tier }}
{{- $env := dict "HF_HOME" "/models/huggingface" "HOME" "/tmp" }}
{{- with or (($own.resources).requests).cpu (($own.resources).limits).cpu }}
  {{- /* torch would start a thread for each core of the node */}}
  {{- $cores := hasSuffix "m" (toString .) | ternary (div (trimSuffix "m" (toString .)) 1000) (float64 . | int) }}
  {{- $_ := set $env "OMP_NUM_THREADS" (div $cores (include "tilewire.ranksInPod" $) | max 1) }}
{{- end }}
{{- range $own.env }}
  {{- $_ := unset $env .name }}
- {{ toJson . }}
{{- end }}
{{- range $name, $value := $env }}
- {name: {{ $name }}, value: {{ quote $value }}}
{{- end }}
{{- with .root.Values.secrets.hubToken }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: token}
{{- end }}
{{- end }}
