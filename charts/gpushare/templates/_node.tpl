{{/*
What the plugin's and the keeper's pods have in common: (list . "label" ...), the labels of which any one, set to
"true", puts the pod on a node. Any change here makes every running keeper outdated.
*/}}
{{- define "gpushare.nodePod" -}}
{{- $root := first . -}}
priorityClassName: system-node-critical
# NVML and MPS name processes by the node's PIDs.
hostPID: true
enableServiceLinks: false
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
tolerations:
  {{- toYaml $root.Values.node.tolerations | nindent 2 }}
{{- $selector := deepCopy ($root.Values.node.nodeSelector | default dict) }}
{{- if and $root.Values.driver.gpuOperator (not (has "gpushare.dev/keeper" (rest .))) }}
{{- /*
The GPU Operator waits only for pods that have this key in their nodeSelector. The keeper lacks it, because the label is
also paused for a mere restart of the driver's pod, which share pods outlive.
*/}}
{{- $_ := set $selector "nvidia.com/gpu.deploy.client" "true" }}
{{- end }}
{{ include "gpushare.nodeSelector" $selector }}
affinity:
  {{- include "gpushare.nodeAffinity" . | nindent 2 }}
{{- end }}

{{/* The value node.affinity, with our requirements added to each of its terms. It takes the arguments of nodePod. */}}
{{- define "gpushare.nodeAffinity" -}}
{{- $affinity := deepCopy ((first .).Values.node.affinity | default dict) }}
{{- $nodes := $affinity.nodeAffinity | default dict }}
{{- $given := ($nodes.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) }}
{{- /* The GPU Operator gives its label another value while it replaces the driver. */}}
{{- $driverLabel := "nvidia.com/gpu.deploy.client" }}
{{- $driverStays := list (dict "key" $driverLabel "operator" "DoesNotExist") (dict "key" $driverLabel "operator" "In" "values" (list "true")) }}
{{- $terms := list }}
{{- range $label := rest . }}
{{- /* The keeper's own label holds it regardless. The operator removes that once the node has no share pods. */}}
{{- range $driver := ternary (list nil) $driverStays (eq $label "gpushare.dev/keeper") }}
{{- range $given }}
{{- $ours := list (dict "key" $label "operator" "In" "values" (list "true")) $driver | compact }}
{{- $terms = append $terms (set (deepCopy .) "matchExpressions" (concat $ours (.matchExpressions | default list))) }}
{{- end }}
{{- end }}
{{- end }}
{{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
{{ set $affinity "nodeAffinity" $nodes | toYaml }}
{{- end }}

{{- define "gpushare.nodeContainer" -}}
image: {{ include "gpushare.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0, readOnlyRootFilesystem: true}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "gpushare.nodeMounts" -}}
- {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
- {name: state, mountPath: /var/lib/gpushare}
- {name: tmp, mountPath: /tmp}
{{- end }}

{{- define "gpushare.nodeVolumes" -}}
# The driver is looked for here, and may be mounted long after the pod has started.
- {name: host, hostPath: {path: /, type: Directory}}
- {name: state, hostPath: {path: /var/lib/gpushare, type: DirectoryOrCreate}}
- {name: tmp, emptyDir: {}}
{{- end }}
