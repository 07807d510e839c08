{{- $args := list }}
{{- range .Values.allow }}
{{- $args = append $args (print "--allow=" .) }}
{{- end }}
{{- with .Values.index }}
{{- $args = append $args (print "--index=" .) }}
{{- end }}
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
    {{- dict "root" . "component" "dispatcher" "image" (include "forebay.image" .) "port" 5050 "args" $args "env" list "grace" 10 | include "forebay.server" | nindent 4 }}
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
    - { name: grpc, port: 5050, targetPort: grpc }
    - { name: http, port: 9464, targetPort: http }
