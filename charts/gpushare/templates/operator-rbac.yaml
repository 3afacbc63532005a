{{- $part := list . "operator" }}
{{- $name := include "gpushare.name" $part }}
{{ include "gpushare.account" $part }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpushare.clusterMetadata" $part | nindent 2 }}
rules:
  # Admission reads a pod's share, and fits the sidecar to the namespace's LimitRanges.
  - {apiGroups: [gpushare.dev], resources: [gpushares], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [limitranges], verbs: [list, watch]}
  # The webhook warns of a resource that no node offers.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  # Each replica publishes its CA in our own webhook configurations.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [{{ $name }}]
    verbs: [get, list, watch, patch]
  # The share controller makes each status from pods and GpuNodes.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [gpushare.dev], resources: [gpunodes], verbs: [list, watch]}
  - {apiGroups: [gpushare.dev], resources: [gpushares/status], verbs: [patch]}
  # It finds refused pods and stuck rolling updates in workloads and FailedCreate events, and a team's limits in its
  # quotas and its namespace's labels.
  - {apiGroups: [apps], resources: [replicasets, statefulsets, daemonsets], verbs: [list, watch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events, resourcequotas, namespaces], verbs: [list, watch]}
  # The node controller sets the keeper's and the models' labels and the condition KeeperUpToDate, closes a GpuNode whose
  # plugin has gone, and deletes the GpuNode of a node that is no longer enabled.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [gpushare.dev], resources: [gpunodes/status], verbs: [patch]}
  - {apiGroups: [gpushare.dev], resources: [gpunodes], verbs: [get, delete]}
  # It also deletes outdated keepers, and GPU pods that a kubelet rejected.
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  # It evicts the pods of a GPU that is being drained or stays failed, and tells them.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpushare.metadata" $part | nindent 2 }}
rules:
  # Leader election: one replica at a time runs the controllers. A replica of release 0.1 needs update during an upgrade.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, patch, update]}
  # The ConfigMap by which it learns of an uninstall.
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ include "gpushare.name" (list . "uninstall-check") }}], verbs: [create, patch]}
  # A replica's CA is dropped once its pod is gone.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  # The DaemonSets' newest revisions tell which keepers are outdated, and which nodes run the new plugin.
  - {apiGroups: [apps], resources: [controllerrevisions], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpushare.metadata" $part | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
