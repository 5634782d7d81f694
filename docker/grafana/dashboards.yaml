apiVersion: 1
providers:
  - {name: Quire, type: file, options: {path: /var/lib/grafana/dashboards}}
