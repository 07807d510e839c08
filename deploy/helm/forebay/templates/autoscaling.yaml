{{- define "forebay.scalingBehavior" -}}
scaleUp:
  # The dispatcher's number is already smoothed, and accelerators are idle until it is met.
  stabilizationWindowSeconds: 0
  policies: [{ type: Pods, value: {{ .maxWorkers }}, periodSeconds: 15 }]
scaleDown:
  stabilizationWindowSeconds: {{ .scaleDownSeconds }}
{{- end }}

{{- $scaling := .Values.autoscaling }}
{{- $name := print (include "forebay.name" .) "-worker" }}
{{- if has $scaling.mode (list "external" "cpu") }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels:
    {{- include "forebay.labels" . | nindent 4 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ $name }} }
  minReplicas: {{ $scaling.minWorkers }}
  maxReplicas: {{ $scaling.maxWorkers }}
  behavior:
    {{- include "forebay.scalingBehavior" $scaling | nindent 4 }}
  metrics:
    {{- if eq $scaling.mode "external" }}
    - type: External
      external:
        metric:
          name: forebay_desired_workers
          selector:
            matchLabels: { app_kubernetes_io_instance: {{ quote .Release.Name }} }
        # One for each pod, so the number of pods is the metric itself.
        target: { type: AverageValue, averageValue: "1" }
    {{- end }}
    {{- with $scaling.cpuUtilization }}
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: {{ . }} }
    {{- end }}
{{- else if eq $scaling.mode "keda" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels:
    {{- include "forebay.labels" . | nindent 4 }}
spec:
  scaleTargetRef: { name: {{ $name }} }
  minReplicaCount: {{ $scaling.minWorkers }}
  maxReplicaCount: {{ $scaling.maxWorkers }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- include "forebay.scalingBehavior" $scaling | nindent 8 }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $scaling.prometheusUrl }}
        query: max(forebay_desired_workers{namespace="{{ .Release.Namespace }}", app_kubernetes_io_instance="{{ .Release.Name }}"})
        threshold: "1"
        # A dispatcher that is not being scraped has not asked for zero workers.
        ignoreNullValues: "false"
    {{- with $scaling.cpuUtilization }}
    - type: cpu
      metricType: Utilization
      metadata: { value: {{ quote . }} }
    {{- end }}
{{- end }}
