{{- /* After an uninstall, removes what our programs made. Their RBAC is gone by then, so they cannot make it again. */}}
{{- $part := list . "clean-up" }}
{{- $name := include "gpushare.name" $part }}
{{- $leases := list "gpushare-scheduler" "gpushare-bind" }}
{{- define "gpushare.cleanUp.hook" -}}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpushare.metadata" $part | nindent 2 }}
  {{- include "gpushare.cleanUp.hook" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpushare.clusterMetadata" $part | nindent 2 }}
  {{- include "gpushare.cleanUp.hook" . | nindent 2 }}
rules:
  # The label gpushare.dev/keeper, and the GpuNodes.
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
  - {apiGroups: [gpushare.dev], resources: [gpunodes], verbs: [deletecollection]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpushare.metadata" $part | nindent 2 }}
  {{- include "gpushare.cleanUp.hook" . | nindent 2 }}
rules:
  # It starts only once the operator is gone, and waits for our pods to exit.
  - {apiGroups: [apps], resources: [deployments], resourceNames: [gpushare-operator], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  # The Leases that the operator and the scheduler made.
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: {{ append $leases "gpushare-operator" | toJson }}, verbs: [delete]}
  # The operator's ConfigMap, which only Helm's own uninstall has deleted by now.
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ include "gpushare.name" (list . "uninstall-check") }}], verbs: [delete]}
{{- range $kind, $metadata := dict "ClusterRole" "gpushare.clusterMetadata" "Role" "gpushare.metadata" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- include $metadata $part | nindent 2 }}
  {{- include "gpushare.cleanUp.hook" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- if (.Values.networkPolicy).enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gpushare.metadata" $part | nindent 2 }}
  {{- include "gpushare.cleanUp.hook" . | nindent 2 }}
spec:
  {{- include "gpushare.networkPolicy.subject" $part | nindent 2 }}
  {{- include "gpushare.networkPolicy.egress" . | nindent 2 }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "gpushare.metadata" $part | nindent 2 }}
  {{- include "gpushare.cleanUp.hook" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 180
  template:
    metadata:
      {{- /* A mesh's proxy would keep the Job from finishing. */}}
      {{- $noMesh := dict "sidecar.istio.io/inject" "false" "linkerd.io/inject" "disabled" }}
      {{- include "gpushare.podMetadata" (concat $part (list $noMesh .Values.operator.podAnnotations)) | nindent 6 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      {{- include "gpushare.operator.scheduling" (list . dict) | nindent 6 }}
      containers:
        - name: clean-up
          image: {{ include "gpushare.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [gpushare-operator, clean-up]
          args:
            {{- range $leases }}
            - --lease={{ . }}
            {{- end }}
          resources: {{ toJson .Values.operator.resources }}
          securityContext:
            {{- include "gpushare.operator.securityContext" . | nindent 12 }}
