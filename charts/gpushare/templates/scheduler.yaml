{{- if .Values.scheduler.enabled }}
{{- $part := list . "scheduler" }}
{{- $name := include "gpushare.name" $part }}
{{- $config := include "gpushare.scheduler.config" . }}
{{- /* Managed clusters add a suffix to their version that no image has, and Argo CD may leave out the patch number. */}}
{{- $version := semver .Capabilities.KubeVersion.Version }}
{{- $tag := printf "v%d.%d.%d" $version.Major $version.Minor $version.Patch }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpushare.metadata" $part | nindent 2 }}
data:
  config.yaml: |
    {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpushare.metadata" $part | nindent 2 }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "gpushare.selector" $part | nindent 6 }}
  template:
    metadata:
      {{- $annotations := dict "checksum/config" (sha256sum $config) "kubectl.kubernetes.io/default-container" "placement" }}
      {{- include "gpushare.podMetadata" (concat $part (list $annotations .Values.scheduler.podAnnotations)) | nindent 6 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "gpushare.operator.scheduling" (list . .Values.scheduler) | nindent 6 }}
      terminationGracePeriodSeconds: 5
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "gpushare.selector" $part | nindent 14 }}
      containers:
        - name: placement
          image: {{ include "gpushare.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [gpushare-operator, placement]
          args:
            - --whole-gpu-resource={{ .Values.wholeGpuResource }}
            {{- if not (kindIs "invalid" .Values.scheduler.maxIsolatedGpus) }}
            - --max-isolated-gpus={{ .Values.scheduler.maxIsolatedGpus | int }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.scheduler.placementResources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- include "gpushare.operator.securityContext" . | nindent 12 }}
        - name: kube-scheduler
          image: {{ include "gpushare.imageReference" (list .Values.scheduler.image $tag) | quote }}
          imagePullPolicy: {{ .Values.scheduler.image.pullPolicy }}
          command: [kube-scheduler, --config=/etc/gpushare/config.yaml, --secure-port=0]
          volumeMounts:
            - {name: config, mountPath: /etc/gpushare, readOnly: true}
          resources: {{ toJson .Values.scheduler.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- /* Its image runs as root. OpenShift assigns a user, and refuses any other. */}}
            {{- if not (include "gpushare.isOpenShift" .) }}
            runAsUser: 65532
            {{- end }}
            {{- include "gpushare.operator.securityContext" . | nindent 12 }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
{{- end }}
