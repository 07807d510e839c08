{{- define "forebay.scalingBehavior" -}}
scaleUp:
  # The dispatcher's number is already smoothed, and accelerators are idle until it is met.
  stabilizationWindowSeconds: 0
  policies: [{ type: Pods, value: {{ .maxWorkers }}, periodSeconds: 15 }]
scaleDown:
  stabilizationWindowSeconds: {{ .scaleDownSeconds }}
{{- end }}

{{- $home := include "forebay.home" . | fromJson }}
{{- range $pool := include "forebay.pools" . | fromJsonArray }}
{{- $scaling := $pool.autoscaling }}
{{- $name := print (include "forebay.name" $) "-" $pool.component }}
{{- $cpuTarget := include "forebay.cpuTarget" $pool | int }}
{{- /* How much of the dispatcher's number one pod stands for. Rounding down would add a pod. */}}
{{- $perPod := divf (ceil (divf 100000 ($scaling.sharePercent | default 100))) 1000 }}
{{- if has $scaling.mode (list "external" "cpu") }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels:
    {{- include "forebay.labels" $ | nindent 4 }}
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
            matchLabels: { app_kubernetes_io_instance: {{ quote $home.release }} }
        target: { type: AverageValue, averageValue: {{ quote $perPod }} }
    {{- end }}
    {{- with $cpuTarget }}
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: {{ . }} }
    {{- end }}
{{- else if eq $scaling.mode "keda" }}
{{- $query := printf `max(forebay_desired_workers{namespace="%s", app_kubernetes_io_instance="%s"})` $home.namespace $home.release }}
{{- with $scaling.above }}
{{- $query = printf "clamp_min(%s - %d, 0)" $query (int .) }}
{{- end }}
{{- /* A dispatcher that is not being scraped has not asked for zero workers. */}}
{{- $metadata := dict "serverAddress" $scaling.prometheusUrl "query" $query "threshold" (toString $perPod) "ignoreNullValues" "false" }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels:
    {{- include "forebay.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: { name: {{ $name }} }
  minReplicaCount: {{ $scaling.minWorkers }}
  maxReplicaCount: {{ $scaling.maxWorkers }}
  {{- if not $scaling.minWorkers }}
  # KEDA itself, and not its HPA, adds the first worker and removes the last.
  pollingInterval: 5
  cooldownPeriod: {{ $scaling.scaleDownSeconds }}
  {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      {{- if gt (len $name) 54 }}
      # KEDA's own name for it would be over 63 characters.
      name: {{ $name }}
      {{- end }}
      behavior:
        {{- include "forebay.scalingBehavior" $scaling | nindent 8 }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        {{- mergeOverwrite $metadata ($scaling.triggerMetadata | default dict) | toYaml | nindent 8 }}
      {{- with $scaling.authenticationRef }}
      authenticationRef:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- with $cpuTarget }}
    - type: cpu
      metricType: Utilization
      metadata: { value: {{ quote . }} }
    {{- end }}
{{- end }}
{{- end }}
