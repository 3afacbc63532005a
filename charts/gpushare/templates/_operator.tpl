{{/* The context of a container that needs no rights on its node. It passes restricted Pod Security. */}}
{{- define "gpushare.operator.securityContext" -}}
runAsNonRoot: true
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/*
Where one part's pods may run, and how they get their image: (list . $itsValues). What it leaves empty is as for the
operator, but for the affinity to other pods, which is usually about the operator's own replicas.
*/}}
{{- define "gpushare.operator.scheduling" -}}
{{- $own := last . }}
{{- $operator := (first .).Values.operator -}}
{{ include "gpushare.nodeSelector" ($own.nodeSelector | default $operator.nodeSelector) }}
{{- with $own.affinity | default (pick ($operator.affinity | default dict) "nodeAffinity") }}
affinity: {{ toJson . }}
{{- end }}
{{- with $own.tolerations | default $operator.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- with $own.priorityClassName | default $operator.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{/* What admission adds to pods, as the operator reads it. */}}
{{- define "gpushare.operator.admission" -}}
wholeGpuResource: {{ quote .Values.wholeGpuResource }}
{{- if .Values.scheduler.enabled }}
schedulerName: gpushare
{{- end }}
{{- with .Values.workloads.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
{{- if .Values.driver.gpuOperator }}
gpuOperator: true
{{- end }}
tolerations: {{ .Values.workloads.tolerations | default list | toJson }}
shmSize: {{ required "defaults.shmSize needs a size, such as 2Gi" .Values.defaults.shmSize }}
sidecar:
  image: {{ include "gpushare.image" . | quote }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  resources:
    {{- range $list, $amounts := .Values.sidecar.resources }}
    {{ $list }}: {cpu: {{ quote $amounts.cpu }}, memory: {{ quote $amounts.memory }}}
    {{- end }}
{{- end }}

{{/* How a webhook reaches the operator: (list . "/path"). The operator writes caBundle, so it is never rendered. */}}
{{- define "gpushare.webhook.call" -}}
admissionReviewVersions: [v1]
sideEffects: None
clientConfig:
  service:
    name: {{ include "gpushare.name" (list (index . 0) "operator") }}
    namespace: {{ (index . 0).Release.Namespace | quote }}
    path: {{ index . 1 }}
    port: 443
{{- end }}

{{/* CEL: whether a container of the pod asks for one of a list of resources. It cannot fail on a missing field. */}}
{{- define "gpushare.webhook.asksFor" -}}
[object.spec.?containers, object.spec.?initContainers].exists(containers, containers.orValue([]).exists(c,
{{- " " }}c.?resources.?limits.orValue({}).exists(name, name in {{ toJson . }})))
{{- end }}

{{/* The namespaces whose pods are admitted even while the operator is down. */}}
{{- define "gpushare.webhook.vitalNamespaces" -}}
{{ list "kube-system" .Release.Namespace | uniq | toJson }}
{{- end }}
