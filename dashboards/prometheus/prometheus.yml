global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: gemmtune
    static_configs:
      - targets: ["127.0.0.1:4366"]
    # For a daemon with tokens and TLS:
    # scheme: https
    # authorization:
    #   credentials_file: /etc/prometheus/gemmtune-read-token
