{{/* Lays files/panels.yaml out in rows of three. */}}
{{- define "tilewire.dashboard" -}}
title: Tilewire {{ .Release.Namespace }}/{{ .Release.Name }}
uid: tilewire-{{ include "tilewire.pods" . | sha256sum | trunc 12 }}
schemaVersion: 39
time: {from: now-1h, to: now}
refresh: 30s
templating:
  list: [{name: datasource, type: datasource, query: prometheus}]
panels:
  {{- $panels := .Files.Get "files/panels.yaml" | replace "$pods" (include "tilewire.pods" .) }}
  {{- range $index, $panel := fromYamlArray $panels }}
  - id: {{ add1 $index }}
    type: timeseries
    title: {{ quote $panel.title }}
    gridPos: {"x": {{ mod $index 3 | mul 8 }}, "y": {{ div $index 3 | mul 8 }}, "w": 8, "h": 8}
    datasource: {type: prometheus, uid: "${datasource}"}
    fieldConfig: {defaults: {unit: {{ $panel.unit }}, min: 0}, overrides: []}
    targets:
      {{- range $legend, $query := $panel.queries }}
      - {refId: {{ quote $legend }}, legendFormat: {{ quote $legend }}, expr: {{ quote $query }}}
      {{- end }}
  {{- end }}
{{- end }}
