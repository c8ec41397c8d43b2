apiVersion: 1
providers:
  - name: conceptserve
    type: file
    options:
      path: /etc/grafana/dashboards
