{{- if .Values.monitoring.prometheusOperator }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "forebay.name" . }}
  labels:
    {{- merge dict .Values.monitoring.labels (include "forebay.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    {{- include "forebay.servers" . | nindent 4 }}
  jobLabel: app.kubernetes.io/instance
  # The autoscaler finds its release by this label, which scraping by annotation also gives.
  podTargetLabels: [app.kubernetes.io/instance]
  podMetricsEndpoints:
    - { port: http, interval: 10s }
{{- with .Files.Get "files/alerts.yaml" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "forebay.name" $ }}
  labels:
    {{- merge dict $.Values.monitoring.labels (include "forebay.labels" $ | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- /* Each release's rules watch that release alone, so that two releases raise no alert twice. */}}
  {{- replace `job!=""` (printf `namespace="%s", job="%s"` $.Release.Namespace $.Release.Name) . | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "forebay.name" . }}-dashboard
  labels:
    {{- include "forebay.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  forebay.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
