global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: gemmtune
    static_configs:
      - targets: ["127.0.0.1:4366"]
    # A redirect could lead the token to plain HTTP.
    follow_redirects: false
    # For a daemon with tokens. Prometheus sends one over any scheme, so keep these together.
    # scheme: https
    # authorization:
    #   credentials_file: /etc/prometheus/gemmtune-read-token
