apiVersion: v1
kind: Service
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- include "tilewire.releaseLabels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "tilewire.tierLabels" (dict "root" . "tier" "gateway") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.httpPort }}, targetPort: http}
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: grpc}
{{- range $tier := list "encoder" "decoder" }}
{{- $of := dict "root" $ "tier" $tier }}
---
apiVersion: v1
kind: Service
{{ include "tilewire.metadata" (merge (dict "name" (include "tilewire.serviceName" $of)) $of) }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # tiers judge health themselves, and sooner
  selector:
    {{- include "tilewire.labels" $of | nindent 4 }}
    tilewire/serves: "true"
  ports:
    - {name: grpc, port: 50051}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-metrics
  labels: {{- include "tilewire.tierLabels" (dict "root" . "tier" "metrics") | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "tilewire.releaseLabels" . | nindent 4 }}
    tilewire/serves: "true"
  ports:
    - {name: metrics, port: 9090}
