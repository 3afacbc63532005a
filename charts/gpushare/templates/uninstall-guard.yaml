{{- /*
The guard is both an object of the release and a pre-delete hook, so deleting it is the first step of an uninstall.
While share pods run the operator refuses that: Helm prints the reason, and has not yet marked the release as
uninstalling. A hook Job could not print a reason, and would leave the release in that state.
*/}}
{{- range $isHook := .Values.uninstall.force | ternary (list false) (list false true) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpushare.metadata" (list $ "uninstall-guard") | nindent 2 }}
  {{- if $isHook }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  {{- end }}
data:
  purpose: This cannot be deleted while share pods run, which stops `helm uninstall`.
{{- end }}
