{{- /* The CRDs are templates, since Helm never upgrades crds/. An uninstall keeps them, and so keeps users' GpuShares. */}}
{{- if .Values.crds.install }}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- /* They have none of the chart's own labels, so that `kubectl delete --selector` can leave them out. */}}
{{- with $.Values.commonLabels }}
{{- $_ := set $crd.metadata "labels" . }}
{{- end }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
