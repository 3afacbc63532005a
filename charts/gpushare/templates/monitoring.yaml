{{- $monitoring := .Values.monitoring }}
{{- $part := list . "monitoring" }}
{{- if $monitoring.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "gpushare.metadataWith" (append $part $monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpushare
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $monitoring.podMonitor.interval }}
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: job, replacement: gpushare}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
        - {action: replace, targetLabel: component, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]}
        # Keep these labels only where they name a tenant. Otherwise a whole GPU's series would carry the plugin pod's name.
        - {action: labeldrop, regex: namespace|pod|container}
{{- end }}
{{- if $monitoring.alerts.enabled }}
{{- $quarter := div (int .Values.webhook.certificateLifetimeSeconds) 4 | toString }}
{{- $group := first (.Files.Get "files/alerts.yaml" | replace "648000" $quarter | fromYaml).groups }}
{{- $omitted := $monitoring.alerts.omit | default list }}
{{- $names := list }}
{{- $rules := list }}
{{- range $group.rules }}
{{- $names = append $names .alert }}
{{- if and (not (has .alert $omitted)) (or $.Values.scheduler.enabled (ne .alert "GpushareSchedulerDown")) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
{{- range $omitted }}
{{- if not (has . $names) }}
{{- fail (printf "monitoring.alerts.omit names %q, but the alerts are %s" . (join ", " $names)) }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpushare.metadataWith" (append $part $monitoring.labels) | nindent 2 }}
spec:
  groups:
    - name: {{ $group.name }}
      rules:
        {{- toYaml $rules | nindent 8 }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpushare.metadataWith" (list . "dashboard" $monitoring.dashboard.labels) | nindent 2 }}
data:
  gpushare.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
