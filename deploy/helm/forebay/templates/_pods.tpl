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

{{/* With a subPath, a mount would not follow its Secret. */}}
{{- define "forebay.volumeMounts" -}}
- { name: tmp, mountPath: /tmp }
- { name: token, mountPath: /etc/forebay/token, readOnly: true }
{{- if .Values.tls.existingSecret }}
- { name: tls, mountPath: /etc/forebay/tls, readOnly: true }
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
A server's pod template. Takes `root`, `command`, `component`, its values as `own`, `image`, `port`,
`args`, `env`, `volumes`, `mounts`, `resources` and `grace`.
*/}}
{{- define "forebay.server" -}}
{{- $values := .root.Values }}
{{- $own := .own }}
{{- $host := $values.ipv6 | ternary "[::]" "0.0.0.0" }}
{{- $selector := set (include "forebay.selector" .root | fromYaml) "app.kubernetes.io/component" .component -}}
metadata:
  labels:
    {{- mergeOverwrite (include "forebay.labels" .root | fromYaml) ($values.podLabels | default dict) ($own.podLabels | default dict) $selector | toYaml | nindent 4 }}
  {{- $scrape := $values.monitoring.prometheusOperator | ternary dict (dict "prometheus.io/scrape" "true" "prometheus.io/port" "9464") }}
  {{- with mergeOverwrite $scrape ($values.podAnnotations | default dict) ($own.podAnnotations | default dict) }}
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
  {{- with $own.topologySpreadConstraints }}
  topologySpreadConstraints:
    {{- range . }}
    {{- /* Without a selector, a constraint counts no pods and so spreads nothing. */}}
    - {{ hasKey . "labelSelector" | ternary dict (dict "labelSelector" (dict "matchLabels" $selector)) | merge (deepCopy .) | toJson }}
    {{- end }}
  {{- end }}
  containers:
    - name: {{ .command }}
      image: {{ quote .image }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args:
        - {{ .command }}
        - --listen={{ $host }}:{{ .port }}
        - --http={{ $host }}:9464
        - --log-format={{ $values.logFormat }}
        {{- concat .args ($own.extraArgs | default list) | toYaml | nindent 8 }}
      env:
        {{- $env := include "forebay.serverEnv" .root | fromYamlArray }}
        {{- concat $env .env ($values.env | default list) ($own.env | default list) | include "forebay.env" | nindent 8 }}
      {{- with concat ($values.envFrom | default list) ($own.envFrom | default list) }}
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
        {{- toYaml .resources | nindent 8 }}
      securityContext:
        {{- toYaml $values.securityContext | nindent 8 }}
      volumeMounts:
        {{- include "forebay.volumeMounts" .root | nindent 8 }}
        {{- with concat .mounts ($values.volumeMounts | default list) }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    {{- include "forebay.volumes" .root | nindent 4 }}
    {{- with concat .volumes ($values.volumes | default list) }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
