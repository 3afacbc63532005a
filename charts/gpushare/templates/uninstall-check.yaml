{{- /*
The operator creates a ConfigMap of this name, so the first step of an uninstall is to delete that one. While share pods
run the operator refuses: Helm prints the reason, and has not yet marked the release as uninstalling. A hook Job could
not print a reason, and would leave the release in that state.

The release itself must not have the ConfigMap too. kustomize, and so Flux, refuses an object that is rendered twice, and
`kubectl delete -f` would print the refusal and go on.
*/}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpushare.metadata" (list . "uninstall-check") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
