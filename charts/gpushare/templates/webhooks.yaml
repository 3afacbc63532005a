{{- /* Only pods that ask for a GPU are sent to the operator, so failing closed cannot endanger the cluster. */}}
{{- $vital := include "gpushare.webhook.vitalNamespaces" . | fromJsonArray }}
{{- $closed := list "gpushare.dev/memory-gib" "gpushare.dev/sidecar" }}
{{- $open := list }}
{{- if hasPrefix "gpushare.dev/" .Values.wholeGpuResource }}
{{- $closed = append $closed .Values.wholeGpuResource }}
{{- else }}
{{- /* If other device plugins serve this resource too, its pods must still start while the operator is down. */}}
{{- $open = list .Values.wholeGpuResource }}
{{- end }}
{{- $label := "object.metadata.?labels['gpushare.dev/share'].hasValue()" }}
{{- $ours := printf "%s || %s" $label (include "gpushare.webhook.asksFor" $closed) }}
{{- $entries := list
  (dict "name" "pods" "policy" "Fail" "namespaces" "NotIn" "match" $ours)
  (dict "name" "system-pods" "policy" "Ignore" "namespaces" "In" "match" $ours) }}
{{- if $open }}
{{- $match := printf "!(%s) && %s" $ours (include "gpushare.webhook.asksFor" $open) }}
{{- $entries = append $entries (dict "name" "whole-gpu-pods" "policy" "Ignore" "match" $match) }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "gpushare.clusterMetadata" (list . "operator") | nindent 2 }}
webhooks:
  {{- range $entries }}
  - name: {{ .name }}.gpushare.dev
    {{- include "gpushare.webhook.call" (list $ "/pods") | nindent 4 }}
    failurePolicy: {{ .policy }}
    timeoutSeconds: {{ eq .policy "Fail" | ternary 10 3 }}
    reinvocationPolicy: IfNeeded
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: Namespaced}
    {{- with .namespaces }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: {{ . }}, values: {{ toJson $vital }}}
    {{- end }}
    matchConditions:
      - name: asks-for-a-gpu
        expression: {{ quote .match }}
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "gpushare.clusterMetadata" (list . "operator") | nindent 2 }}
{{- /* All fail open: a manifest can always be applied, and a namespace or a broken installation removed. */}}
webhooks:
  {{- range include "gpushare.mistakes.webhooks" . | fromYamlArray }}
  - name: {{ .name }}-mistakes.gpushare.dev
    {{- include "gpushare.webhook.call" (list $ "/mistakes") | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 2
    rules:
      {{- range .rules }}
      - {{ merge . (dict "operations" (list "CREATE" "UPDATE") "apiVersions" (list "v1") "scope" "Namespaced") | toJson }}
      {{- end }}
    {{- with .conditions }}
    matchConditions: {{ toJson . }}
    {{- end }}
  {{- end }}
  - name: share-deletion.gpushare.dev
    {{- include "gpushare.webhook.call" (list . "/share-deletion") | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 3
    rules:
      - {operations: [DELETE], apiGroups: [gpushare.dev], apiVersions: [v1alpha1], resources: [gpushares], scope: Namespaced}
  {{- if not .Values.uninstall.force }}
  - name: uninstall.gpushare.dev
    {{- include "gpushare.webhook.call" (list . "/uninstall") | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 10
    rules:
      - {operations: [CREATE, DELETE], apiGroups: [""], apiVersions: [v1], resources: [configmaps], scope: Namespaced}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
    objectSelector:
      matchLabels: {app.kubernetes.io/name: gpushare, app.kubernetes.io/component: uninstall-check}
    matchConditions:
      {{- /*
      Argo CD starts an uninstall by creating the hook, Helm by deleting the operator's ConfigMap, and the manual's steps
      for kubectl by a dry run of that. If the hook itself is deleted, it is by `kubectl delete -f`, which nothing stops.
      */}}
      - name: starts-an-uninstall
        expression: >-
          request.operation == 'CREATE' ? object.metadata.?annotations['helm.sh/hook'].hasValue()
          : request.dryRun || !oldObject.metadata.?annotations['helm.sh/hook'].hasValue()
  {{- end }}
