{{/*
The live objects of earlier revisions that still answer requests, under "items". Helm would delete
them at once; they stay in the release until the Job in handover.yaml retires them.
*/}}
{{- define "tilewire.oldObjects" -}}
{{- $kinds := list "apps/v1 Deployment" "v1 Service" "policy/v1 PodDisruptionBudget" }}
{{- $kinds = concat $kinds (list "autoscaling/v2 HorizontalPodAutoscaler") }}
{{- /* Only those that the release has used: whoever installs it may have no right to list others. */}}
{{- range (lookup "apps/v1" "Deployment" .Release.Namespace "").items }}
  {{- if eq (dig "metadata" "labels" "app.kubernetes.io/instance" "" .) $.Release.Name }}
    {{- range dig "metadata" "annotations" "tilewire/custom-kinds" "" . | splitList "," }}
      {{- if $.Capabilities.APIVersions.Has (replace " " "/" .) }}
        {{- $kinds = append $kinds . | uniq }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $objects := list }}
{{- $answering := list }}
{{- $current := include "tilewire.revision" . }}
{{- range $kinds }}
  {{- $kind := split " " . }}
  {{- range (lookup $kind._0 $kind._1 $.Release.Namespace "").items }}
    {{- $labels := .metadata.labels | default dict }}
    {{- $revision := get $labels "tilewire/revision" }}
    {{- $isOurs := eq (get $labels "app.kubernetes.io/instance") $.Release.Name }}
    {{- $isOthers := or .metadata.ownerReferences .metadata.deletionTimestamp }}
    {{- if and $isOurs $revision (ne $revision $current) (not $isOthers) }}
      {{- $metadata := pick .metadata "name" "labels" }}
      {{- $annotations := pick .metadata.annotations "tilewire/served-model-name" "tilewire/custom-kinds" }}
      {{- $_ := set $metadata "annotations" $annotations }}
      {{- $objects = append $objects (dict "apiVersion" $kind._0 "kind" $kind._1 "metadata" $metadata "spec" .spec) }}
      {{- if and (eq (get $labels "app.kubernetes.io/component") "gateway") (.status).readyReplicas }}
        {{- $answering = append $answering $revision }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
items:
{{- range $objects }}
{{- if has (index .metadata.labels "tilewire/revision") $answering }}
  - {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* An autoscaled tier keeps its size through an upgrade, and a new revision starts at that size. */}}
{{- define "tilewire.liveReplicas" -}}
{{- $kind := include "tilewire.kind" . | fromYaml }}
{{- $live := lookup $kind.apiVersion $kind.kind .root.Release.Namespace (include "tilewire.name" .) }}
{{- $count := ($live.spec).replicas | default 0 }}
{{- if not $live }}
  {{- range (include "tilewire.oldObjects" .root | fromYaml).items }}
    {{- if eq (index .metadata.labels "app.kubernetes.io/component") $.tier }}
      {{- $count = max $count (.spec.replicas | default 0) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- with $count }}replicas: {{ . }}{{ end }}
{{- end }}
