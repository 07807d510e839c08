{{- /* What values.schema.json cannot say, or cannot say clearly. */}}
{{- $mistakes := list }}
{{- if not .Values.allow }}
{{- $mistakes = append $mistakes "set allow to the folders and URL prefixes that jobs may read, as in --set allow={s3://bucket}" }}
{{- end }}
{{- with .Values.autoscaling }}
{{- if and (ne .mode "none") (gt (int .minWorkers) (int .maxWorkers)) }}
{{- $mistakes = append $mistakes "autoscaling.minWorkers is above autoscaling.maxWorkers" }}
{{- end }}
{{- if and (eq .mode "keda") (not .prometheusUrl) }}
{{- $mistakes = append $mistakes "autoscaling.mode=keda needs autoscaling.prometheusUrl" }}
{{- end }}
{{- if and (eq .mode "cpu") (not .cpuUtilization) }}
{{- $mistakes = append $mistakes "autoscaling.mode=cpu needs an autoscaling.cpuUtilization above 0" }}
{{- end }}
{{- end }}
{{- if not (or (dig "requests" "cpu" "" .Values.worker.resources) (dig "limits" "cpu" "" .Values.worker.resources)) }}
{{- $mistakes = append $mistakes "set worker.resources.requests.cpu, from which a worker sizes its threads" }}
{{- end }}
{{- with .Values.worker.spill }}
{{- if and .storageClassName .volume }}
{{- $mistakes = append $mistakes "set worker.spill.storageClassName or worker.spill.volume, not both" }}
{{- end }}
{{- if and .storageClassName (not (hasKey $.Values.podSecurityContext "fsGroup")) }}
{{- $mistakes = append $mistakes "worker.spill.storageClassName needs podSecurityContext.fsGroup, such as 65532, or only root could write to the claim" }}
{{- end }}
{{- end }}
{{- if and .Values.tls.clientCertificates (not .Values.tls.existingSecret) }}
{{- $mistakes = append $mistakes "tls.clientCertificates needs tls.existingSecret" }}
{{- end }}
{{- if and .Values.worker.allowPython (not .Values.worker.image) }}
{{- $mistakes = append $mistakes "worker.allowPython needs worker.image: the Python image, with those modules added" }}
{{- end }}
{{- if and .Values.exampleJob.enabled (not .Values.exampleJob.data) }}
{{- $mistakes = append $mistakes "exampleJob.enabled needs exampleJob.data" }}
{{- end }}
{{- with $mistakes }}
{{- fail (join "; " .) }}
{{- end }}
