{{/* The name of one part's objects: (list . "plugin"). A cluster has one gpushare, so the release's name is left out. */}}
{{- define "gpushare.name" -}}
gpushare-{{ index . 1 }}
{{- end }}

{{/* The labels that select one part's pods. They hold no version, so a pod template changes only when the pod must. */}}
{{- define "gpushare.selector" -}}
app.kubernetes.io/name: gpushare
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{/* One part's selector, and the value commonLabels. */}}
{{- define "gpushare.podLabels" -}}
{{ include "gpushare.selector" . }}
{{- range $name, $value := (index . 0).Values.commonLabels }}
{{- if regexMatch "^app[.]kubernetes[.]io/(name|instance|component|version|managed-by)$" $name }}
{{- fail (printf "commonLabels cannot have %s, which the chart sets itself: remove it" $name) }}
{{- end }}
{{ quote $name }}: {{ quote $value }}
{{- end }}
{{- end }}

{{/* The metadata of one part's pod template: (list . "plugin" $annotations ...). The first to set an annotation wins. */}}
{{- define "gpushare.podMetadata" -}}
labels:
  {{- include "gpushare.podLabels" . | nindent 2 }}
{{- $annotations := dict }}
{{- range slice . 2 | reverse }}
{{- range $name, $value := . }}
{{- $_ := set $annotations $name $value }}
{{- end }}
{{- end }}
{{- with $annotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "gpushare.labels" -}}
{{- $root := index . 0 -}}
{{ include "gpushare.podLabels" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* The name, namespace and labels of one part's namespaced object. */}}
{{- define "gpushare.metadata" -}}
name: {{ include "gpushare.name" . }}
namespace: {{ (index . 0).Release.Namespace | quote }}
labels:
  {{- include "gpushare.labels" . | nindent 2 }}
{{- end }}

{{/* The name and labels of one part's cluster-scoped object. */}}
{{- define "gpushare.clusterMetadata" -}}
name: {{ include "gpushare.name" . }}
labels:
  {{- include "gpushare.labels" . | nindent 2 }}
{{- end }}

{{/* An image's reference: (list .Values.image "default tag"). */}}
{{- define "gpushare.imageReference" -}}
{{- $image := first . -}}
{{ $image.repository }}{{ with $image.digest }}@{{ . }}{{ else }}:{{ $image.tag | default (last $) }}{{ end }}
{{- end }}

{{- define "gpushare.image" -}}
{{ include "gpushare.imageReference" (list .Values.image .Chart.AppVersion) }}
{{- end }}

{{/* A node selector from the values, narrowed to the nodes that can run the image unless it names a platform itself. */}}
{{- define "gpushare.nodeSelector" -}}
nodeSelector: {{ merge (dict) (. | default dict) (dict "kubernetes.io/os" "linux" "kubernetes.io/arch" "amd64") | toJson }}
{{- end }}

{{/* "true" on OpenShift, and otherwise nothing. */}}
{{- define "gpushare.isOpenShift" -}}
{{- $detected := .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
{{- if kindIs "bool" .Values.openShift | ternary .Values.openShift $detected }}true{{ end }}
{{- end }}

{{/* One part's service account, bound to the ClusterRole of the same name. */}}
{{- define "gpushare.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpushare.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "gpushare.clusterMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "gpushare.name" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "gpushare.name" . }}, namespace: {{ (index . 0).Release.Namespace | quote }}}
{{- end }}
