apiVersion: 1
providers:
  - name: packwell
    type: file
    options:
      path: /etc/grafana/dashboards
