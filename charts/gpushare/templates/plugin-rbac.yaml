{{ include "gpushare.account" (list . "plugin") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpushare.clusterMetadata" (list . "plugin") | nindent 2 }}
rules:
  # The plans and settings of its node's pods, and its node's mode label.
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
  # Events about memory limits, processes outside MPS, and faults. A repeat is a patch.
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
  # The same, for a plugin of release 0.1 that an upgrade has not yet replaced.
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # Its GpuNode. The policy below keeps it from any other.
  - {apiGroups: [gpushare.dev], resources: [gpunodes], verbs: [get, create]}
  - {apiGroups: [gpushare.dev], resources: [gpunodes/status], verbs: [patch]}
  # It watches its own for cordons and reservations, and counts all, to write its usage less often in a large cluster.
  - {apiGroups: [gpushare.dev], resources: [gpunodes], verbs: [list, watch]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpushare.clusterMetadata" (list . "plugin") | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [gpushare.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [gpunodes, gpunodes/status]}
  matchConditions:
    - name: from-a-plugin
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ include "gpushare.name" (list . "plugin") }}"
  validations:
    - expression: object.metadata.name in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
      message: a device plugin may write only the GpuNode of its own node
    - expression: request.operation != 'CREATE' || !object.?spec.?gpus.hasValue()
      message: only an administrator may cordon or reserve a GPU
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "gpushare.clusterMetadata" (list . "plugin") | nindent 2 }}
spec:
  policyName: {{ include "gpushare.name" (list . "plugin") }}
  validationActions: [Deny]
