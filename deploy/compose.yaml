# The service and its monitoring on one machine:
#   export FOREBAY_DATA=/path/to/data FOREBAY_TOKEN=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.yaml up --build --detach
name: forebay

x-environment: &environment
  FOREBAY_TOKEN: ${FOREBAY_TOKEN:?set it to a secret, such as the output of openssl rand -hex 32}
  OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318
  # Prometheus scrapes the servers, so the collector gets only their traces.
  OTEL_METRICS_EXPORTER: none

x-data: &data
  type: bind
  source: ${FOREBAY_DATA:?set it to the full path of a folder of training data}
  target: /data
  read_only: true

x-server: &server
  image: forebay:local
  pull_policy: never
  environment: *environment
  volumes: [*data, { type: volume, target: /tmp }]
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  dispatcher:
    <<: *server
    build: { context: .., dockerfile: deploy/Dockerfile }
    command: [dispatcher, --listen=0.0.0.0:5050, --http=0.0.0.0:9464, --allow=/data]
    ports: ["127.0.0.1:5050:5050", "127.0.0.1:9464:9464"]
    healthcheck:
      test: [CMD, forebay, status]
      interval: 10s

  worker:
    <<: *server
    command: [worker, --dispatcher=dispatcher:5050, --listen=0.0.0.0:5051, --http=0.0.0.0:9464]
    environment:
      <<: *environment
      # On the volume that each container has at /tmp.
      FOREBAY_SPILL: /tmp/spill
      FOREBAY_SPILL_SIZE: ${FOREBAY_SPILL_SIZE:-10GiB}
    depends_on: [dispatcher]
    # Longer than a worker's drain.
    stop_grace_period: 30s
    deploy:
      replicas: 2
      resources:
        limits: { cpus: "2", memory: 4G }

  # docker compose -f deploy/compose.yaml run --rm trainer '/data/train-*.tfrecord'
  trainer:
    profiles: [trainer]
    build: { context: .., dockerfile: deploy/Dockerfile, target: python }
    entrypoint: [python, /example/train.py]
    environment:
      <<: *environment
      FOREBAY_SERVICE: dispatcher:5050
    volumes: ["./helm/forebay/files/train.py:/example/train.py:ro"]
    depends_on: [worker]

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro

  grafana:
    image: docker.io/grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/forebay/dashboard.json
    volumes:
      - ./monitoring/dashboard.json:/etc/forebay/dashboard.json:ro
      - ./monitoring/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/forebay.yaml:ro
      - ./monitoring/grafana-sources.yaml:/etc/grafana/provisioning/datasources/forebay.yaml:ro

  collector:
    image: docker.io/otel/opentelemetry-collector-contrib:0.135.0
    volumes: ["./monitoring/collector.yaml:/etc/otelcol-contrib/config.yaml:ro"]

  jaeger:
    image: docker.io/jaegertracing/all-in-one:1.72.0
    ports: ["127.0.0.1:16686:16686"]
    environment:
      COLLECTOR_OTLP_GRPC_HOST_PORT: 0.0.0.0:4317
      MEMORY_MAX_TRACES: "50000"
