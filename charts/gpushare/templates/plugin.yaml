apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpushare.metadata" (list . "plugin") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpushare.selector" (list . "plugin") | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # Two plugins never run side by side: an older kubelet would disconnect the new one when the old one exits.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ .Values.node.maxUnavailable | default "10%" }}}
  # A plugin that crashes soon after it has served stops the rollout too.
  minReadySeconds: 5
  template:
    metadata:
      {{- include "gpushare.podMetadata" (list . "plugin" .Values.plugin.podAnnotations) | nindent 6 }}
    spec:
      {{- include "gpushare.nodePod" (list . "gpushare.dev/enabled") | nindent 6 }}
      serviceAccountName: {{ include "gpushare.name" (list . "plugin") }}
      containers:
        - name: plugin
          {{- include "gpushare.nodeContainer" . | nindent 10 }}
          command:
            - gpushare-plugin
            - run
            {{- with .Values.driver.root }}
            - {{ printf "--driver-root=%s" . | quote }}
            {{- end }}
            - --injection={{ .Values.driver.injection }}
            - {{ printf "--cdi-kind=%s" .Values.driver.cdiKind | quote }}
            {{- with .Values.workloads.runtimeClassName }}
            - {{ printf "--runtime-class=%s" . | quote }}
            {{- end }}
            {{- if .Values.plugin.reportNuma }}
            - --report-numa
            {{- end }}
            - --whole-resource={{ .Values.wholeGpuResource }}
            - --default-compute-limit-percent={{ .Values.defaults.computeLimitPercent }}
            {{- if eq (toString .Values.workloads.leanKernels) "false" }}
            - --no-lean-kernels
            {{- end }}
            {{- if eq (toString .Values.workloads.busyTime) "false" }}
            - --no-busy-time
            {{- end }}
            - --hold-seconds={{ .Values.keeper.holdSeconds }}
            - {{ printf "--device-plugin-dir=%s" .Values.node.devicePluginDir | quote }}
            - --pod-resources-socket=/run/pod-resources/kubelet.sock
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          ports:
            - {name: metrics, containerPort: 8080}
          # Ready once its GpuNode has been ready, so a rollout stops at a plugin that does not serve.
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.plugin.resources | nindent 12 }}
          volumeMounts:
            {{- include "gpushare.nodeMounts" . | nindent 12 }}
            - {name: device-plugins, mountPath: {{ .Values.node.devicePluginDir | quote }}}
            - {name: cdi, mountPath: /run/cdi}
            - {name: pod-resources, mountPath: /run/pod-resources, readOnly: true}
      volumes:
        {{- include "gpushare.nodeVolumes" . | nindent 8 }}
        - {name: device-plugins, hostPath: {path: {{ .Values.node.devicePluginDir | quote }}, type: Directory}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - {name: pod-resources, hostPath: {path: {{ printf "%s/pod-resources" .Values.node.kubeletRoot | quote }}, type: Directory}}
