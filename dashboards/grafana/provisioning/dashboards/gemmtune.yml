apiVersion: 1
providers:
  - name: gemmtune
    folder: gemmtune
    type: file
    options:
      path: /var/lib/grafana/dashboards/gemmtune
