# packwell, Prometheus and Grafana, each published on loopback only. See docs/monitoring.md.
name: packwell

services:
  packwell:
    build: ..
    image: packwell
    environment:
      PACKWELL_ADMIN_TOKEN: ${PACKWELL_ADMIN_TOKEN:?choose a secret; it guards every change}
      PACKWELL_TOKEN: # Passed on, if it is set.
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"] # HTTP and gRPC
    volumes: ["packwell:/var/lib/packwell"]
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 35s # Requests have 30 s to finish.
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    configs:
      - source: token
        target: /etc/prometheus/packwell-token
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.1
    environment:
      # Anyone who reaches the port may look. There is no account, and so no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/packwell.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/packwell.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/packwell.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/packwell.json:ro
    depends_on: [prometheus]
    restart: unless-stopped

configs:
  token:
    content: ${PACKWELL_TOKEN:-unset} # A server without PACKWELL_TOKEN ignores it.

volumes:
  packwell:
  prometheus:
