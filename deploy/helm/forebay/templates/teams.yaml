{{- /* No pod names a team or has a checksum of these, so a change to them restarts nothing. */}}
{{- if .Values.teams }}
{{- $name := print (include "forebay.name" .) "-teams" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels:
    {{- include "forebay.labels" . | nindent 4 }}
data:
  teams.toml: |
    {{- range $team, $own := .Values.teams }}
    [{{ $team }}]
    token_file = "/etc/forebay/teams/{{ $team }}"
    allow = {{ toJson $own.allow }}
    {{- if hasKey $own "allowPython" }}
    allow_python = {{ toJson $own.allowPython }}
    {{- end }}
    {{- with $own.share }}
    share = {{ int . }}
    {{- end }}
    {{- with $own.maxWorkers }}
    max_workers = {{ int . }}
    {{- end }}
    {{- end }}
{{- if not .Values.token.teamsSecret }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "forebay.labels" . | nindent 4 }}
data:
  {{- range $team, $_ := .Values.teams }}
  {{ quote $team }}: {{ dig "data" $team (randAlphaNum 48 | b64enc) $kept | quote }}
  {{- end }}
{{- end }}
{{- end }}
