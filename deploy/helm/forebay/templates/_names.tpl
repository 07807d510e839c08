{{/* The prefix of every object's name. */}}
{{- define "forebay.name" -}}
{{ include "forebay.nameOf" .Release.Name }}
{{- end }}

{{/* Takes a release's name. It leaves room for the longest suffix. */}}
{{- define "forebay.nameOf" -}}
{{- $name := contains "forebay" . | ternary . (print . "-forebay") -}}
{{- if gt (len $name) 40 -}}
{{- $name = printf "%s-%s" (trunc 33 $name) (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- /* A Service's name starts with a letter and has no dots. */ -}}
{{- regexReplaceAll "^[0-9]" $name "forebay-${0}" | replace "." "-" -}}
{{- end }}

{{/* Empty in a release of workers alone. */}}
{{- define "forebay.hasDispatcher" -}}
{{ if not (dig "release" "" (.Values.join | default dict)) }}true{{ end }}
{{- end }}

{{/* The `release` and `namespace` that have the dispatcher, as JSON. */}}
{{- define "forebay.home" -}}
{{- $join := .Values.join | default dict }}
{{- dict "release" ($join.release | default .Release.Name) "namespace" ($join.namespace | default .Release.Namespace) | toJson }}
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
{{- $components := list "dispatcher" "worker" }}
{{- range $name, $_ := .Values.workerPools }}
{{- $components = append $components (print "worker-" $name) }}
{{- end -}}
matchLabels:
  {{- include "forebay.selector" . | nindent 2 }}
matchExpressions:
  - { key: app.kubernetes.io/component, operator: In, values: [{{ join ", " $components }}] }
{{- end }}

{{- define "forebay.service" -}}
{{- $home := include "forebay.home" . | fromJson -}}
{{ include "forebay.nameOf" $home.release }}.{{ $home.namespace }}.svc:5050
{{- end }}

{{- define "forebay.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "forebay.tokenSecret" -}}
{{- $home := include "forebay.home" . | fromJson -}}
{{ .Values.token.existingSecret | default (print (include "forebay.nameOf" $home.release) "-token") }}
{{- end }}

{{- define "forebay.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (.Values.serviceAccount.create | ternary (include "forebay.name" .) "default") }}
{{- end }}
