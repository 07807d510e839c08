{{- $hasDispatcher := include "forebay.hasDispatcher" . }}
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
    - port: http
      interval: 10s
      {{- if not $hasDispatcher }}
      {{- $home := include "forebay.home" . | fromJson }}
      # These workers count towards the dashboard and the alerts of the release that they join.
      relabelings:
        - { action: replace, targetLabel: job, replacement: {{ quote $home.release }} }
        - { action: replace, targetLabel: namespace, replacement: {{ quote $home.namespace }} }
      {{- end }}
{{- /* Each release's rules watch that release alone, so that two releases raise no alert twice. */}}
{{- $file := .Files.Get "files/alerts.yaml" | replace `job!=""` (printf `namespace="%s", job="%s"` .Release.Namespace .Release.Name) | fromYaml }}
{{- $groups := list }}
{{- range $group := $file.groups }}
{{- $rules := list }}
{{- range $group.rules }}
{{- if not (has .alert ($.Values.monitoring.disabledAlerts | default list)) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
{{- if $rules }}
{{- $groups = append $groups (set $group "rules" $rules) }}
{{- end }}
{{- end }}
{{- if and $hasDispatcher $groups }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "forebay.name" $ }}
  labels:
    {{- merge dict $.Values.monitoring.labels (include "forebay.labels" $ | fromYaml) | toYaml | nindent 4 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- end }}
{{- if and $hasDispatcher .Values.monitoring.dashboard }}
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
