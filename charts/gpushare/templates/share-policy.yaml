{{- /* Only a warning: pods get a safe cap in any case, and GPUs before Hopper keep this one. */}}
{{- $part := list . "shares" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpushare.clusterMetadata" $part | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {operations: [CREATE, UPDATE], apiGroups: [gpushare.dev], apiVersions: [v1alpha1], resources: [gpushares], scope: Namespaced}
  variables:
    - name: cap
      expression: object.spec.?computeLimitPercent.orValue({{ int .Values.defaults.computeLimitPercent }})
  validations:
    - expression: object.spec.?computeBurst.orValue(false) || variables.cap in {{ .Files.Get "files/safe-compute-limits.json" | trim }}
      messageExpression: >-
        'under a computeLimitPercent of ' + string(variables.cap) + (has(object.spec.computeLimitPercent) ? '' : ' (the default in the chart)') + ', cuBLAS can give wrong results with no error on an H100 or H200, so pods there get a safe cap instead (12, 25, 50 and 100 are safe): the status shows the cap in force'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "gpushare.clusterMetadata" $part | nindent 2 }}
spec:
  policyName: {{ include "gpushare.name" $part }}
  validationActions: [Warn]
