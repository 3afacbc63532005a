{{- if .Values.scheduler.enabled }}
{{- $part := list . "scheduler" }}
{{- $name := include "gpushare.name" $part }}
{{ include "gpushare.account" $part }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpushare.clusterMetadata" $part | nindent 2 }}
rules:
  # Placement watches GpuNodes, and gets one before each bind. All else that it reads, any scheduler may read.
  - {apiGroups: [gpushare.dev], resources: [gpunodes], verbs: [get, list, watch]}
  # A quota's label can limit isolation.
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch]}
  # Preemption evicts, so that the API server enforces disruption budgets.
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
{{- /* What kube-scheduler reads changes with each Kubernetes version, and these two roles change with it. */}}
{{- range $role := list "kube-scheduler" "volume-scheduler" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-as-{{ $role }}
  labels:
    {{- include "gpushare.labels" $part | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:{{ $role }}"}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpushare.metadata" $part | nindent 2 }}
rules:
  # One Lease puts binds in order. The other elects the leader among replicas.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpushare-bind, {{ $name }}], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpushare.metadata" $part | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
