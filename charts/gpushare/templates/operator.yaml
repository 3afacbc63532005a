{{- $part := list . "operator" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpushare.metadata" $part | nindent 2 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  # A new replica counts only once the Service has had time to lead to it.
  minReadySeconds: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "gpushare.selector" $part | nindent 6 }}
  template:
    metadata:
      {{- include "gpushare.podMetadata" (append $part .Values.operator.podAnnotations) | nindent 6 }}
    spec:
      serviceAccountName: {{ include "gpushare.name" $part }}
      {{- include "gpushare.operator.scheduling" (list . .Values.operator) | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "gpushare.selector" $part | nindent 14 }}
      containers:
        - name: operator
          image: {{ include "gpushare.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [gpushare-operator, serve]
          args:
            - --webhook-port={{ .Values.webhook.port | int }}
            - --max-unavailable={{ .Values.node.maxUnavailable | default "10%" }}
            {{- $eviction := .Values.eviction | default dict }}
            - --eviction={{ dig "enabled" true $eviction }}
            - --evict-after-seconds={{ dig "afterSeconds" 30 $eviction | int }}
            - --max-failed-percent={{ dig "maxFailedPercent" 50 $eviction | int }}
            {{- if not (kindIs "invalid" .Values.scheduler.maxIsolatedGpus) }}
            - --max-isolated-gpus={{ .Values.scheduler.maxIsolatedGpus | int }}
            {{- end }}
            - --certificate-lifetime-seconds={{ .Values.webhook.certificateLifetimeSeconds | int }}
            - {{ include "gpushare.operator.admission" . | fromYaml | toJson | print "--admission=" | quote }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.name}}
          ports:
            - {name: webhook, containerPort: {{ .Values.webhook.port | int }}}
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.operator.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- include "gpushare.operator.securityContext" . | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gpushare.metadata" $part | nindent 2 }}
spec:
  selector:
    {{- include "gpushare.selector" $part | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "gpushare.metadata" $part | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "gpushare.selector" $part | nindent 6 }}
