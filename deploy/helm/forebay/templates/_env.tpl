{{/*
Takes a list of variables, and gives each name once, as the API server requires. A later one
replaces an earlier one, except that OTEL_RESOURCE_ATTRIBUTES add up.
*/}}
{{- define "forebay.env" -}}
{{- $names := list }}
{{- $byName := dict }}
{{- range $index, $variable := deepCopy . }}
{{- $name := required "each entry of env needs a name" $variable.name }}
{{- $earlier := dig $name "value" "" $byName }}
{{- $itself := printf "$(%s)" $name }}
{{- $value := $variable.value | default "" | toString }}
{{- if and $earlier (contains $itself $value) }}
{{- $_ := set $variable "value" (replace $itself $earlier $value) }}
{{- else if and $earlier (eq $name "OTEL_RESOURCE_ATTRIBUTES") }}
{{- if $variable.valueFrom }}
{{- /* Only the kubelet knows this value, so it joins the two. */}}
{{- $alias := printf "RESOURCE_ATTRIBUTES_%d" $index }}
{{- $names = append $names $alias }}
{{- $_ := set $byName $alias (set $variable "name" $alias) }}
{{- $value = printf "$(%s)" $alias }}
{{- end }}
{{- $variable = dict "name" $name "value" (list $earlier $value | compact | join ",") }}
{{- end }}
{{- /* $(NAME) sees only earlier variables, so a replacement moves only if it refers to others. */}}
{{- if or (contains "$(" $value) (not (has $name $names)) }}
{{- $names = append (without $names $name) $name }}
{{- end }}
{{- $_ := set $byName $name $variable }}
{{- end }}
{{- $env := list }}
{{- range $names }}
{{- $env = append $env (get $byName .) }}
{{- end }}
{{- toYaml $env }}
{{- end }}

{{/* The chart's own variables for the dispatcher and the workers. */}}
{{- define "forebay.serverEnv" -}}
- { name: FOREBAY_TOKEN_FILE, value: /etc/forebay/token/token }
{{- if .Values.tls.existingSecret }}
{{ include "forebay.certificate" . }}
- { name: FOREBAY_TLS_CA, value: /etc/forebay/tls/ca.crt }
{{- end }}
{{- if .Values.tls.clientCertificates }}
- { name: FOREBAY_TLS_CLIENT_CERTS, value: "true" }
{{- end }}
{{- if .Values.instanceCredentials }}
- { name: FOREBAY_INSTANCE_CREDENTIALS, value: "1" }
{{- end }}
{{ include "forebay.otlp" . }}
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
