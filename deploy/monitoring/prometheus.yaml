# For Compose. Elsewhere, change the targets, and keep one `job` for a dispatcher and its workers.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: forebay
    # Compose's DNS gives an address for each container of a service.
    dns_sd_configs:
      - { names: [dispatcher, worker], type: A, port: 9464, refresh_interval: 5s }

  # Servers that push their metrics over OTLP instead.
  - job_name: collector
    honor_labels: true
    static_configs:
      - targets: ["collector:8889"]
