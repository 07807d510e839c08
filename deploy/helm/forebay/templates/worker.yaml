{{- range $worker := include "forebay.pools" . | fromJsonArray }}
{{- $name := print (include "forebay.name" $) "-" $worker.component }}
{{- $args := list (print "--dispatcher=" (include "forebay.service" $)) (print "--drain-timeout=" $worker.drainSeconds) }}
{{- range $worker.allowPython }}
{{- $args = append $args (print "--allow-python=" .) }}
{{- end }}
{{- /* Trainers and other workers connect to a worker by its pod's address. */}}
{{- $env := list (dict "name" "FOREBAY_ADVERTISE" "valueFrom" (dict "fieldRef" (dict "fieldPath" "status.podIP"))) }}
{{- /* Without a limit there is no quota, and a worker would size itself for the whole node. */}}
{{- if not (dig "limits" "cpu" "" $worker.resources) }}
{{- $env = append $env (dict "name" "FOREBAY_THREADS" "valueFrom" (dict "resourceFieldRef" (dict "resource" "requests.cpu" "divisor" "1"))) }}
{{- end }}
{{- /* A tenth is left for the file system's own use. As variables, they give way to `extraArgs`. */}}
{{- $spill := $worker.spill }}
{{- $env = append $env (dict "name" "FOREBAY_SPILL" "value" "/spill") }}
{{- $env = append $env (dict "name" "FOREBAY_SPILL_SIZE" "value" (printf "%dMiB" (div (mul $spill.sizeGiB 1024 9) 10))) }}
{{- /* The scheduler does not count an emptyDir's size limit, so the room has to be requested. */}}
{{- $resources := deepCopy $worker.resources }}
{{- if not (or $spill.volume $spill.storageClassName (dig "limits" "ephemeral-storage" "" $resources)) }}
{{- $resources = merge $resources (dict "requests" (dict "ephemeral-storage" (printf "%dGi" (int $spill.sizeGiB)))) }}
{{- end }}
{{- $volumes := list (set (include "forebay.spillVolume" $spill | fromYaml) "name" "spill") }}
{{- $mounts := list (dict "name" "spill" "mountPath" "/spill") }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels:
    {{- include "forebay.labels" $ | nindent 4 }}
spec:
  {{- if eq $worker.autoscaling.mode "none" }}
  replicas: {{ $worker.autoscaling.minWorkers }}
  {{- end }}
  strategy:
    rollingUpdate: { maxSurge: 25%, maxUnavailable: 0 }
  selector:
    matchLabels:
      {{- include "forebay.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $worker.component }}
  template:
    {{- dict "root" $ "command" "worker" "component" $worker.component "own" $worker "image" ($worker.image | default (include "forebay.image" $)) "port" 5051 "args" $args "env" $env "resources" $resources "volumes" $volumes "mounts" $mounts "grace" (add $worker.drainSeconds 10) | include "forebay.server" | nindent 4 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels:
    {{- include "forebay.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ $worker.maxUnavailable }}
  # Workers are not ready while the dispatcher is away, and that must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "forebay.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $worker.component }}
{{- if $.Values.serviceMesh }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels:
    {{- include "forebay.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  # A worker also serves while it drains, and while the dispatcher is away.
  publishNotReadyAddresses: true
  selector:
    {{- include "forebay.selector" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $worker.component }}
  ports:
    # Istio finds an HTTP port by the Service's name, which callers of a pod's address do not send.
    - { name: tcp, port: 5051, targetPort: grpc, appProtocol: tcp }
{{- end }}
{{- end }}
