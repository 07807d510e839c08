{{/*
The worker pools, as a JSON list. Each has the keys of `worker`, its own `autoscaling`, its
`component`, and the `path` of its values for messages.
*/}}
{{- define "forebay.pools" -}}
{{- $pools := list }}
{{- $base := set (omit .Values.worker "enabled") "autoscaling" .Values.autoscaling }}
{{- /* `helm upgrade --reuse-values` leaves the key out, which must not remove the workers. */}}
{{- if dig "enabled" true .Values.worker }}
{{- $pools = append $pools (merge (dict "component" "worker" "path" "") $base) }}
{{- end }}
{{- range $name, $own := .Values.workerPools }}
{{- $pool := deepCopy $base }}
{{- range $key, $value := $own }}
{{- if has $key (list "spill" "autoscaling") }}
{{- range $inner, $setting := $value }}
{{- $_ := set (get $pool $key) $inner $setting }}
{{- end }}
{{- else }}
{{- $_ := set $pool $key $value }}
{{- end }}
{{- end }}
{{- /* A component of its own keeps the pool out of the other pools' selectors, which cannot change. */}}
{{- $_ := set $pool "component" (print "worker-" $name) }}
{{- $_ = set $pool "path" (printf "in workerPools.%s, " $name) }}
{{- if dig "enabled" true $pool }}
{{- $pools = append $pools $pool }}
{{- end }}
{{- end }}
{{- toJson $pools }}
{{- end }}

{{/* A Kubernetes quantity of CPUs, such as 1.5 or 500m, in thousandths. */}}
{{- define "forebay.milliCpus" -}}
{{- $text := toString . }}
{{- hasSuffix "m" $text | ternary 1 1000 | mulf (trimSuffix "m" $text) | int }}
{{- end }}

{{/*
A pool's target for CPU use, in percent of its request, as an HPA measures. A worker has threads for
its whole limit, so a fallback that went by the request would outbid the dispatcher's number.
*/}}
{{- define "forebay.cpuTarget" -}}
{{- $target := int .autoscaling.cpuUtilization }}
{{- $request := dig "requests" "cpu" 0 .resources | include "forebay.milliCpus" | int }}
{{- $limit := dig "limits" "cpu" 0 .resources | include "forebay.milliCpus" | int }}
{{- if and (ne .autoscaling.mode "cpu") $request (gt $limit $request) }}
{{- $target = div (mul $target $limit) $request }}
{{- end }}
{{- $target }}
{{- end }}
