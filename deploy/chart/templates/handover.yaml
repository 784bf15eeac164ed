{{- with (include "tilewire.oldObjects" . | fromYaml).items }}
{{- $gateways := list }}
{{- $rest := list }}
{{- range . }}
  {{- $served := index .metadata.annotations "tilewire/served-model-name" }}
  {{- if and (not $.Values.servedModelName) (ne $served $.Values.model.name) }}
    {{- fail (printf "clients ask for the model %q, and would be refused under another name; set servedModelName to that, or to the new name if they are ready for it" $served) }}
  {{- end }}
  {{- $target := printf "%s/%s" (lower .kind) .metadata.name }}
  {{- if eq (index .metadata.labels "app.kubernetes.io/component") "gateway" }}
    {{- $gateways = append $gateways $target }}
  {{- else }}
    {{- $rest = append $rest $target }}
  {{- end }}
---
{{ toYaml . }}
{{- end }}

{{- $new := list }}
{{- range $tier := list "encoder" "decoder" "gateway" }}
  {{- $of := dict "root" $ "tier" $tier }}
  {{- $kind := (include "tilewire.kind" $of | fromYaml).kind }}
  {{- $new = append $new (printf "%s/%s" (lower $kind) (include "tilewire.name" $of)) }}
{{- end }}
{{- $name := print $.Release.Name "-handover" }}
{{- $labels := include "tilewire.tierLabels" (dict "root" $ "tier" "handover") | fromYaml | toJson }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, labels: {{ $labels }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}, labels: {{ $labels }}}
rules:
  {{- /* Nothing to spare, as one can grant only the rights that one has. */}}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch]}
  {{- if gt (int $.Values.decoder.nodes) 1 }}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get, list, watch]}
  {{- end }}
  {{- range . }}
  - apiGroups: [{{ regexReplaceAll "/?v[^/]*$" .apiVersion "" | quote }}]
    resources: [{{ lower .kind }}s]
    resourceNames: [{{ .metadata.name }}]
    verbs: [get, list, watch, delete]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}, labels: {{ $labels }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: {{ $name }}-{{ $.Release.Revision }}, labels: {{ $labels }}}
spec:
  activeDeadlineSeconds: {{ mul 2 $.Values.timeouts.start }}
  template:
    metadata: {labels: {{ $labels }}}
    spec:
      {{- include "tilewire.podBasics" $ | nindent 6 }}
      {{- include "tilewire.placement" (omit $.Values.gateway "affinity") | nindent 6 }}
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      {{- $patience := printf "--timeout=%ds" (int $.Values.timeouts.start) }}
      {{- $delete := list "delete" "--ignore-not-found" $patience }}
      initContainers:
        - name: await-the-new
          args: {{ concat (list "wait" "--for=condition=Available" $patience) $new | toJson }}
          {{- include "tilewire.kubectl" $ | nindent 10 }}
        # `helm upgrade --wait` must see all objects of the release before some of them go.
        - name: pause
          image: {{ include "tilewire.image" $ }}-gateway
          command: [sleep, "10"]
          {{- include "tilewire.smallStep" $ | nindent 10 }}
        # In the foreground, so that their answers have ended before their workers go.
        - name: retire-old-gateways
          args: {{ concat $delete (list "--cascade=foreground") $gateways | toJson }}
          {{- include "tilewire.kubectl" $ | nindent 10 }}
      containers:
        - name: retire-old-workers
          args: {{ concat $delete $rest | toJson }}
          {{- include "tilewire.kubectl" $ | nindent 10 }}
{{- end }}

{{- define "tilewire.kubectl" -}}
image: {{ quote .Values.image.kubectl }}
command: [kubectl]
{{ include "tilewire.smallStep" . }}
{{- end }}

{{- define "tilewire.smallStep" -}}
resources: {requests: {cpu: 10m, memory: 64Mi}}
{{ include "tilewire.restricted" . }}
{{- end }}
