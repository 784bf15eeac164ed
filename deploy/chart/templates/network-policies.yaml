{{- if .Values.networkPolicy.enabled }}
{{- $peers := dict }}
{{- range $tier := list "gateway" "encoder" "decoder" }}
{{- $labels := include "tilewire.tierLabels" (dict "root" $ "tier" $tier) | fromYaml }}
{{- $_ := set $peers $tier (dict "podSelector" (dict "matchLabels" $labels)) }}
{{- end }}
{{- range $tier, $peer := $peers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $tier }}
  labels: {{- include "tilewire.releaseLabels" $ | nindent 4 }}
spec:
  podSelector: {{ toJson $peer.podSelector }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $tier "gateway" }}
    - ports: [{port: 8000}, {port: 50051}]
      {{- with $.Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
    {{- else if eq $tier "encoder" }}
    - ports: [{port: 50051}]
      from: {{ list $peers.gateway $peers.decoder | toJson }}
    {{- else }}
    - ports: [{port: 50051}]
      from: {{ list $peers.gateway | toJson }}
    # Ranks on several nodes meet on ports that they pick themselves.
    - from: {{ list $peers.decoder | toJson }}
    {{- end }}
    {{- with $.Values.networkPolicy.scrapers }}
    - ports: [{port: 9090}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
