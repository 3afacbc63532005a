apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpushare.metadata" (list . "keeper") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpushare.selector" (list . "keeper") | nindent 6 }}
  # Stopping a keeper breaks every MPS client on its node, so the operator replaces one only once there are none.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      {{- include "gpushare.podMetadata" (list . "keeper" .Values.keeper.podAnnotations) | nindent 6 }}
    spec:
      {{- include "gpushare.nodePod" (list . "gpushare.dev/enabled" "gpushare.dev/keeper") | nindent 6 }}
      {{- if include "gpushare.isOpenShift" . }}
      serviceAccountName: {{ include "gpushare.name" (list . "keeper") }}
      {{- end }}
      automountServiceAccountToken: false
      containers:
        - name: keeper
          {{- include "gpushare.nodeContainer" . | nindent 10 }}
          command:
            - gpushare-keeper
            {{- with .Values.driver.root }}
            - {{ printf "--driver-root=%s" . | quote }}
            {{- end }}
          resources:
            requests:
              {{- toYaml .Values.keeper.requests | nindent 14 }}
          volumeMounts:
            {{- include "gpushare.nodeMounts" . | nindent 12 }}
      volumes:
        {{- include "gpushare.nodeVolumes" . | nindent 8 }}
