{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $releases := $policy.releases | default list }}
{{- if not (include "forebay.hasDispatcher" .) }}
{{- $releases = prepend $releases .Values.join }}
{{- end }}
{{- $others := list }}
{{- range $releases }}
{{- $pods := dict "app.kubernetes.io/name" "forebay" "app.kubernetes.io/instance" .release }}
{{- $namespace := dict "kubernetes.io/metadata.name" (.namespace | default $.Release.Namespace) }}
{{- $others = append $others (dict "podSelector" (dict "matchLabels" $pods) "namespaceSelector" (dict "matchLabels" $namespace)) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "forebay.name" . }}
  labels:
    {{- include "forebay.labels" . | nindent 4 }}
spec:
  podSelector:
    {{- include "forebay.servers" . | nindent 4 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  ingress:
    - ports: [{ port: 5050 }, { port: 5051 }]
      from:
        - podSelector:
            matchLabels:
              {{- include "forebay.selector" . | nindent 14 }}
        {{- with concat $others ($policy.trainers | default list) }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- /* An empty `from` would admit everyone. */}}
    {{- with $policy.monitoring }}
    - ports: [{ port: 9464 }]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
  {{- with $policy.egress }}
  egress:
    - ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
    - ports: [{ port: 5050 }, { port: 5051 }]
      to:
        - podSelector:
            {{- include "forebay.servers" $ | nindent 12 }}
        {{- with $others }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
