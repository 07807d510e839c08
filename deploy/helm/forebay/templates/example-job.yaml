{{- $job := .Values.exampleJob }}
{{- if $job.enabled }}
{{- $name := print (include "forebay.name" .) "-example" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels:
    {{- include "forebay.labels" . | nindent 4 }}
data:
  train.py: |
    {{- .Files.Get "files/train.py" | nindent 4 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so each revision has its own.
  name: {{ $name }}-{{ .Release.Revision }}
  labels:
    {{- include "forebay.labels" . | nindent 4 }}
spec:
  completionMode: Indexed
  completions: {{ $job.ranks }}
  parallelism: {{ $job.ranks }}
  template:
    metadata:
      labels:
        {{- include "forebay.labels" . | nindent 8 }}
        app.kubernetes.io/component: example
    spec:
      {{- include "forebay.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: trainer
          image: {{ $job.image | default (print (include "forebay.image" .) "-python") | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, /etc/forebay/example/train.py]
          args:
            - {{ quote $job.data }}
            - {{ print "--image-key=" $job.imageKey | quote }}
            - {{ print "--label-key=" $job.labelKey | quote }}
            - --epochs={{ int $job.epochs }}
            - --batch-size={{ int $job.batchSize }}
            - --step-seconds={{ $job.stepSeconds }}
          env:
            {{- include "forebay.clientEnv" . | nindent 12 }}
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - { name: WORLD_SIZE, value: {{ quote $job.ranks }} }
            {{- with include "forebay.otlp" . }}
            {{- nindent 12 . }}
            {{- end }}
          resources:
            {{- toYaml $job.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            {{- include "forebay.volumeMounts" . | nindent 12 }}
            - { name: example, mountPath: /etc/forebay/example, readOnly: true }
      volumes:
        {{- include "forebay.volumes" . | nindent 8 }}
        - { name: example, configMap: { name: {{ $name }} } }
{{- end }}
