{{/* The prefix of every object's name. It leaves room for the longest suffix. */}}
{{- define "forebay.name" -}}
{{- $name := contains "forebay" .Release.Name | ternary .Release.Name (print .Release.Name "-forebay") -}}
{{- if gt (len $name) 40 -}}
{{- $name = printf "%s-%s" (trunc 33 $name) (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- /* A Service's name starts with a letter and has no dots. */ -}}
{{- regexReplaceAll "^[0-9]" $name "forebay-${0}" | replace "." "-" -}}
{{- end }}

{{- define "forebay.selector" -}}
app.kubernetes.io/name: forebay
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "forebay.labels" -}}
{{ include "forebay.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Selects the dispatcher and the workers, and not the pods that only call them. */}}
{{- define "forebay.servers" -}}
matchLabels:
  {{- include "forebay.selector" . | nindent 2 }}
matchExpressions:
  - { key: app.kubernetes.io/component, operator: In, values: [dispatcher, worker] }
{{- end }}

{{- define "forebay.service" -}}
{{ include "forebay.name" . }}.{{ .Release.Namespace }}.svc:5050
{{- end }}

{{- define "forebay.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "forebay.tokenSecret" -}}
{{ .Values.token.existingSecret | default (print (include "forebay.name" .) "-token") }}
{{- end }}

{{- define "forebay.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (.Values.serviceAccount.create | ternary (include "forebay.name" .) "default") }}
{{- end }}
