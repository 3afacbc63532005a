{{- define "gpushare.networkPolicy.subject" -}}
podSelector:
  matchLabels:
    {{- include "gpushare.selector" . | nindent 4 }}
policyTypes: [Ingress, Egress]
{{- end }}

{{- /* Our programs call only the API server. A policy sees its own port, not its Service's, and AKS gives it by name. */}}
{{- define "gpushare.networkPolicy.egress" -}}
egress:
  {{- with .Values.networkPolicy.egress }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  - ports:
      {{- range list 53 443 6443 8443 16443 }}
      - {protocol: TCP, port: {{ . }}}
      {{- end }}
      - {protocol: UDP, port: 53}
  {{- end }}
{{- end }}

{{- if (.Values.networkPolicy).enabled }}
{{- $policy := .Values.networkPolicy }}
{{- range $name := list "operator" "plugin" "keeper" (.Values.scheduler.enabled | ternary "scheduler" "") | compact }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gpushare.metadata" (list $ $name) | nindent 2 }}
spec:
  {{- include "gpushare.networkPolicy.subject" (list $ $name) | nindent 2 }}
  {{- /* The keeper uses no network. */}}
  {{- if ne $name "keeper" }}
  {{- include "gpushare.networkPolicy.egress" $ | nindent 2 }}
  ingress:
    - ports: [{protocol: TCP, port: 8080}]
      {{- with $policy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- if eq $name "operator" }}
    - ports: [{protocol: TCP, port: {{ int $.Values.webhook.port }}}]
      {{- with $policy.webhookFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
