{{/* The part of a pod's spec that servers and clients share. */}}
{{- define "forebay.pod" -}}
# A Service called `forebay` would otherwise set FOREBAY_* variables.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "forebay.volumes" -}}
- { name: tmp, emptyDir: {} }
- name: token
  secret:
    secretName: {{ include "forebay.tokenSecret" . | quote }}
    items: [{ key: token, path: token }]
{{- with .Values.tls.existingSecret }}
- name: tls
  secret:
    secretName: {{ quote . }}
{{- end }}
{{- end }}

{{- define "forebay.volumeMounts" -}}
- { name: tmp, mountPath: /tmp }
- { name: token, mountPath: /etc/forebay/token, readOnly: true }
{{- if .Values.tls.existingSecret }}
- { name: tls, mountPath: /etc/forebay/tls, readOnly: true }
{{- end }}
{{- end }}

{{- define "forebay.certificate" -}}
- { name: FOREBAY_TLS_CERT, value: /etc/forebay/tls/tls.crt }
- { name: FOREBAY_TLS_KEY, value: /etc/forebay/tls/tls.key }
{{- end }}

{{- define "forebay.otlp" -}}
{{- with .Values.monitoring.otlpEndpoint -}}
- { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
- { name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }} }
- name: OTEL_RESOURCE_ATTRIBUTES
  value: k8s.namespace.name={{ $.Release.Namespace }},k8s.pod.name=$(POD_NAME)
{{- end }}
{{- end }}

{{/* The variables with which a client finds the service and is let in. */}}
{{- define "forebay.clientEnv" -}}
- { name: FOREBAY_SERVICE, value: {{ include "forebay.service" . | quote }} }
- name: FOREBAY_TOKEN
  valueFrom: { secretKeyRef: { name: {{ include "forebay.tokenSecret" . | quote }}, key: token } }
{{- if .Values.tls.existingSecret }}
- { name: FOREBAY_TLS_CA, value: /etc/forebay/tls/ca.crt }
{{- if .Values.tls.clientCertificates }}
{{ include "forebay.certificate" . }}
{{- end }}
{{- end }}
{{- end }}

{{/* The source of a worker's spill volume. Takes `worker.spill`. */}}
{{- define "forebay.spillVolume" -}}
{{- if .volume }}
{{- toYaml .volume }}
{{- else if .storageClassName -}}
ephemeral:
  volumeClaimTemplate:
    spec:
      accessModes: [ReadWriteOnce]
      storageClassName: {{ quote .storageClassName }}
      resources:
        requests: { storage: {{ int .sizeGiB }}Gi }
{{- else -}}
emptyDir: { sizeLimit: {{ int .sizeGiB }}Gi }
{{- end }}
{{- end }}

{{/*
A server's pod template. Takes `root`, `component`, `image`, `port`, `args`, `env` and `grace`, and
for a worker `resources` and `spill`.
*/}}
{{- define "forebay.server" -}}
{{- $values := .root.Values }}
{{- $own := get $values .component }}
{{- $host := $values.ipv6 | ternary "[::]" "0.0.0.0" -}}
metadata:
  labels:
    {{- include "forebay.labels" .root | nindent 4 }}
    app.kubernetes.io/component: {{ .component }}
    {{- with $values.podLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- $scrape := $values.monitoring.prometheusOperator | ternary dict (dict "prometheus.io/scrape" "true" "prometheus.io/port" "9464") }}
  {{- with merge dict $values.podAnnotations $scrape }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "forebay.pod" .root | nindent 2 }}
  serviceAccountName: {{ include "forebay.serviceAccount" .root | quote }}
  terminationGracePeriodSeconds: {{ .grace }}
  {{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
  {{- with get $own $key }}
  {{- dict $key . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  containers:
    - name: {{ .component }}
      image: {{ quote .image }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args:
        - {{ .component }}
        - --listen={{ $host }}:{{ .port }}
        - --http={{ $host }}:9464
        - --log-format={{ $values.logFormat }}
        {{- concat .args $own.extraArgs | toYaml | nindent 8 }}
      env:
        - { name: FOREBAY_TOKEN_FILE, value: /etc/forebay/token/token }
        {{- if $values.tls.existingSecret }}
        {{- include "forebay.certificate" .root | nindent 8 }}
        - { name: FOREBAY_TLS_CA, value: /etc/forebay/tls/ca.crt }
        {{- end }}
        {{- if $values.tls.clientCertificates }}
        - { name: FOREBAY_TLS_CLIENT_CERTS, value: "true" }
        {{- end }}
        {{- if $values.instanceCredentials }}
        - { name: FOREBAY_INSTANCE_CREDENTIALS, value: "1" }
        {{- end }}
        {{- with include "forebay.otlp" .root }}
        {{- nindent 8 . }}
        {{- end }}
        {{- with concat .env $values.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $values.envFrom }}
      envFrom:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      ports:
        - { name: grpc, containerPort: {{ .port }} }
        - { name: http, containerPort: 9464 }
      readinessProbe:
        httpGet: { path: /readyz, port: http }
        periodSeconds: 2
        timeoutSeconds: 2
      livenessProbe:
        httpGet: { path: /healthz, port: http }
        timeoutSeconds: 5
        failureThreshold: 6
      resources:
        {{- .resources | default $own.resources | toYaml | nindent 8 }}
      securityContext:
        {{- toYaml $values.securityContext | nindent 8 }}
      volumeMounts:
        {{- include "forebay.volumeMounts" .root | nindent 8 }}
        {{- if .spill }}
        - { name: spill, mountPath: /spill }
        {{- end }}
        {{- with $values.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    {{- include "forebay.volumes" .root | nindent 4 }}
    {{- with .spill }}
    - name: spill
      {{- include "forebay.spillVolume" . | nindent 6 }}
    {{- end }}
    {{- with $values.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
