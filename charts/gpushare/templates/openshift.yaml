{{- /* What OpenShift must allow the plugin and the keeper. The other parts, and share pods, fit its restricted-v2. */}}
{{- if include "gpushare.isOpenShift" . }}
{{- $part := list . "node" }}
{{- $name := include "gpushare.name" $part }}
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  {{- include "gpushare.clusterMetadata" $part | nindent 2 }}
priority: 0
allowPrivilegedContainer: true
allowPrivilegeEscalation: true
allowHostPID: true
allowHostDirVolumePlugin: true
allowHostIPC: false
allowHostNetwork: false
allowHostPorts: false
allowedCapabilities: []
defaultAddCapabilities: []
requiredDropCapabilities: []
readOnlyRootFilesystem: true
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
volumes: [configMap, downwardAPI, emptyDir, hostPath, projected, secret]
---
# Without an account of its own, the keeper would need the SCC for the namespace's default one.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpushare.metadata" (list . "keeper") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpushare.metadata" $part | nindent 2 }}
rules:
  # Admission of the plugin's and the keeper's pods.
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [{{ $name }}], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpushare.metadata" $part | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  {{- range list "plugin" "keeper" }}
  - {kind: ServiceAccount, name: {{ include "gpushare.name" (list $ .) }}, namespace: {{ $.Release.Namespace | quote }}}
  {{- end }}
{{- end }}
