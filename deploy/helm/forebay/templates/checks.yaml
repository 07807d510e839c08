{{- /* What values.schema.json cannot say, or cannot say clearly. */}}
{{- define "forebay.poolMistakes" -}}
{{- $root := .root }}
{{- with .pool }}
{{- with .autoscaling }}
{{- if and (ne .mode "none") (gt (int .minWorkers) (int .maxWorkers)) }}
- autoscaling.minWorkers is above autoscaling.maxWorkers
{{- end }}
{{- if and (has .mode (list "cpu" "external")) (not .minWorkers) }}
- autoscaling.minWorkers=0 needs autoscaling.mode=keda, as an HPA does not scale from zero
{{- end }}
{{- if and (eq .mode "keda") (not .prometheusUrl) }}
- autoscaling.mode=keda needs autoscaling.prometheusUrl
{{- end }}
{{- if and (eq .mode "cpu") (not .cpuUtilization) }}
- autoscaling.mode=cpu needs an autoscaling.cpuUtilization above 0
{{- end }}
{{- if and (eq .mode "external") .above }}
- autoscaling.above needs autoscaling.mode=keda
{{- end }}
{{- if and (eq .mode "external") (ne (include "forebay.home" $root | fromJson).namespace $root.Release.Namespace) }}
- autoscaling.mode=external cannot see a dispatcher in another namespace, so use keda
{{- end }}
{{- end }}
{{- if not (or (dig "requests" "cpu" "" .resources) (dig "limits" "cpu" "" .resources)) }}
- set worker.resources.requests.cpu, from which a worker sizes its threads
{{- end }}
{{- if and .spill.storageClassName .spill.volume }}
- set worker.spill.storageClassName or worker.spill.volume, not both
{{- end }}
{{- if and .spill.storageClassName (not (hasKey $root.Values.podSecurityContext "fsGroup")) }}
- worker.spill.storageClassName needs podSecurityContext.fsGroup, such as 65532, or only root could write to the claim
{{- end }}
{{- if and .allowPython (not .image) }}
- "worker.allowPython needs worker.image: the Python image, with those modules added"
{{- end }}
{{- end }}
{{- end }}

{{- $mistakes := list }}
{{- $pools := include "forebay.pools" . | fromJsonArray }}
{{- if include "forebay.hasDispatcher" . }}
{{- if not .Values.allow }}
{{- $mistakes = append $mistakes "set allow to the folders and URL prefixes that jobs may read, as in --set allow={s3://bucket}" }}
{{- end }}
{{- if dig "namespace" "" (.Values.join | default dict) }}
{{- $mistakes = append $mistakes "join.namespace needs join.release" }}
{{- end }}
{{- else }}
{{- $home := include "forebay.home" . | fromJson }}
{{- range $key := list "allow" "allowWrite" "index" "teams" }}
{{- if get $.Values $key }}
{{- $mistakes = append $mistakes (printf "%s has no effect with join.release, so set it in the release %s" $key $home.release) }}
{{- end }}
{{- end }}
{{- if ne $home.namespace .Release.Namespace }}
{{- if not .Values.token.existingSecret }}
{{- $mistakes = append $mistakes "join.namespace needs token.existingSecret: a copy of that release's token" }}
{{- end }}
{{- else if eq $home.release .Release.Name }}
{{- $mistakes = append $mistakes "join.release names this release, and has to name one with a dispatcher" }}
{{- end }}
{{- if not $pools }}
{{- $mistakes = append $mistakes "join.release needs worker.enabled or workerPools" }}
{{- end }}
{{- end }}
{{- $shares := dict }}
{{- range $pool := $pools }}
{{- range dict "root" $ "pool" $pool | include "forebay.poolMistakes" | fromYamlArray }}
{{- $mistakes = append $mistakes (print $pool.path .) }}
{{- end }}
{{- if has $pool.autoscaling.mode (list "external" "keda") }}
{{- $above := $pool.autoscaling.above | int | toString }}
{{- $_ := set $shares $above (add (get $shares $above) ($pool.autoscaling.sharePercent | default 100)) }}
{{- end }}
{{- end }}
{{- range $shares }}
{{- if gt . 100 }}
{{- $mistakes = append $mistakes (printf "the pools would add %d%% of the workers that the dispatcher asks for, so divide them with autoscaling.sharePercent or autoscaling.above" .) }}
{{- end }}
{{- end }}
{{- $alerts := list }}
{{- range (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- range .rules }}
{{- $alerts = append $alerts .alert }}
{{- end }}
{{- end }}
{{- range .Values.monitoring.disabledAlerts }}
{{- if not (has . $alerts) }}
{{- $mistakes = append $mistakes (printf "monitoring.disabledAlerts has %s, which is none of %s" . (compact $alerts | uniq | join ", ")) }}
{{- end }}
{{- end }}
{{- if and .Values.tls.clientCertificates (not .Values.tls.existingSecret) }}
{{- $mistakes = append $mistakes "tls.clientCertificates needs tls.existingSecret" }}
{{- end }}
{{- if and .Values.exampleJob.enabled (not .Values.exampleJob.data) }}
{{- $mistakes = append $mistakes "exampleJob.enabled needs exampleJob.data" }}
{{- end }}
{{- with $mistakes }}
{{- fail (join "; " .) }}
{{- end }}
