apiVersion: v1
kind: Pod
metadata:
  name: {{ include "forebay.name" . }}-test
  labels:
    {{- include "forebay.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
spec:
  {{- include "forebay.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: status
      image: {{ include "forebay.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args: [status]
      env:
        {{- include "forebay.clientEnv" . | nindent 8 }}
      resources:
        requests: { cpu: 100m, memory: 128Mi }
        limits: { memory: 128Mi }
      securityContext:
        {{- toYaml .Values.securityContext | nindent 8 }}
      volumeMounts:
        {{- include "forebay.volumeMounts" . | nindent 8 }}
  volumes:
    {{- include "forebay.volumes" . | nindent 4 }}
