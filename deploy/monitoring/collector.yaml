# An OpenTelemetry Collector that passes traces to Jaeger and offers metrics to Prometheus.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317
      http:
        endpoint: 0.0.0.0:4318

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 512
  # This becomes the `job` label, which the dashboard and the alerts expect all servers to share.
  resource/one_job:
    attributes:
      - { key: service.name, value: forebay-otlp, action: upsert }
  batch: {}

exporters:
  otlp/jaeger:
    endpoint: jaeger:4317
    tls:
      insecure: true
  prometheus:
    endpoint: 0.0.0.0:8889
    # Forget a worker soon after it has gone, but not between two of its exports.
    metric_expiration: 90s

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [otlp/jaeger]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, resource/one_job, batch]
      exporters: [prometheus]
