apiVersion: 1
datasources:
  - name: gemmtune
    uid: gemmtune
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      timeInterval: 15s
