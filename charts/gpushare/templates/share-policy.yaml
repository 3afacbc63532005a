{{- /* Only a warning: other GPUs and other versions of cuBLAS may be right under these caps. */}}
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
    - expression: "![[14, 22], [28, 46], [52, 89]].exists(range, range[0] <= variables.cap && variables.cap <= range[1])"
      messageExpression: >-
        'under a computeLimitPercent of ' + string(variables.cap) + (has(object.spec.computeLimitPercent) ? '' : ' (the default in the chart)') + ', cuBLAS can give wrong results with no error on an H100 or H200: use 12, 25, 50 or 100, or check the answers of your model'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "gpushare.clusterMetadata" $part | nindent 2 }}
spec:
  policyName: {{ include "gpushare.name" $part }}
  validationActions: [Warn]
