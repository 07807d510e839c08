{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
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
        {{- with $policy.trainers }}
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
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
