{{- /*
Placement, status and the device plugin trust these annotations, so users may not change them.
The scheduler writes its own through the subresources binding and status, which are not matched here.
The API server checks this policy by itself, so it holds while the operator is down.
*/}}
{{- $part := list . "pods" }}
{{- $annotations := list "gpushare.dev/admitted" "gpushare.dev/preload" "gpushare.dev/planned-gpu" "gpushare.dev/nominated-node" "gpushare.dev/nominated-gpus" "gpushare.dev/compute-limit-percent" "gpushare.dev/quarantined" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpushare.clusterMetadata" $part | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: Namespaced}
  variables:
    - name: changed
      expression: >-
        oldObject == null ? [] : {{ toJson $annotations }}.filter(name,
        object.metadata.?annotations[name].orValue('') != oldObject.metadata.?annotations[name].orValue(''))
  validations:
    - expression: size(variables.changed) == 0
      reason: Forbidden
      messageExpression: >-
        'the annotation ' + variables.changed[0] + ' is written by gpushare and cannot be changed: for other settings, replace the pod'
    - expression: >-
        oldObject != null || request.namespace in {{ include "gpushare.webhook.vitalNamespaces" . }}
        || !object.metadata.?labels['gpushare.dev/share'].hasValue()
        || object.metadata.?annotations['gpushare.dev/admitted'].hasValue()
      reason: Forbidden
      message: >-
        the pod got the label gpushare.dev/share after gpushare's webhook had passed it over, so it would have no GPU:
        put the label in the pod's own manifest
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "gpushare.clusterMetadata" $part | nindent 2 }}
spec:
  policyName: {{ include "gpushare.name" $part }}
  validationActions: [Deny]
