{{- if include "forebay.hasDispatcher" . }}
{{- $args := list }}
{{- range .Values.allow }}
{{- $args = append $args (print "--allow=" .) }}
{{- end }}
{{- range .Values.allowWrite }}
{{- $args = append $args (print "--allow-write=" .) }}
{{- end }}
{{- with .Values.index }}
{{- $args = append $args (print "--index=" .) }}
{{- end }}
{{- $volumes := list }}
{{- $mounts := list }}
{{- if .Values.teams }}
{{- $name := print (include "forebay.name" .) "-teams" }}
{{- $sources := list (dict "configMap" (dict "name" $name)) (dict "secret" (dict "name" (.Values.token.teamsSecret | default $name))) }}
{{- $volumes = list (dict "name" "teams" "projected" (dict "sources" $sources)) }}
{{- $mounts = list (dict "name" "teams" "mountPath" "/etc/forebay/teams" "readOnly" true) }}
{{- $args = append $args "--teams=/etc/forebay/teams/teams.toml" }}
{{- end }}
{{- $own := .Values.dispatcher }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "forebay.name" . }}-dispatcher
  labels:
    {{- include "forebay.labels" . | nindent 4 }}
spec:
  # It holds only soft state: after a restart, workers and trainers call again.
  replicas: 1
  selector:
    matchLabels:
      {{- include "forebay.selector" . | nindent 6 }}
      app.kubernetes.io/component: dispatcher
  template:
    {{- dict "root" . "command" "dispatcher" "component" "dispatcher" "own" $own "image" (include "forebay.image" .) "port" 5050 "args" $args "env" list "volumes" $volumes "mounts" $mounts "resources" $own.resources "grace" 10 | include "forebay.server" | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "forebay.name" . }}
  labels:
    {{- include "forebay.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "forebay.selector" . | nindent 4 }}
    app.kubernetes.io/component: dispatcher
  ports:
    - { name: grpc, port: 5050, targetPort: grpc{{ if .Values.serviceMesh }}, appProtocol: tcp{{ end }} }
    - { name: http, port: 9464, targetPort: http }
{{- end }}
