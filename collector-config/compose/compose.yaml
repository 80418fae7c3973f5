# A collector, Prometheus with matcha's rules, and Grafana with its dashboards, for the jobs on this machine.
# NOT RUN: no container has been started from this file. docs/dashboards.md says what has been checked.
#
#   docker compose --file collector-config/compose/compose.yaml up --detach
#
# Nothing here asks for a password, so every port is bound to loopback. From elsewhere, use an SSH tunnel.

name: matcha

services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.154.0
    command: [--config=/etc/matcha/collector.yaml]
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    volumes:
      - ./collector.yaml:/etc/matcha/collector.yaml:ro
    depends_on: [prometheus]

  prometheus:
    image: prom/prometheus:v3.5.3
    command:
      - --config.file=/etc/matcha/compose/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=100d # a quarter's usage; the default is 15 days
      - --web.enable-otlp-receiver
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/matcha/compose/prometheus.yaml:ro
      - ../prometheus/alerts.yaml:/etc/matcha/prometheus/alerts.yaml:ro
      - ../prometheus/usage.yaml:/etc/matcha/prometheus/usage.yaml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.4.3
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/matcha/dashboards/dashboard.json
      # Visitors can only look, and there is no account with a well-known password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      # Grafana otherwise contacts grafana.com.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
    volumes:
      - ./grafana-datasources.yaml:/etc/grafana/provisioning/datasources/matcha.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/matcha.yaml:ro
      - ../grafana/dashboard.json:/etc/matcha/dashboards/dashboard.json:ro
      - ../grafana/usage.json:/etc/matcha/dashboards/usage.json:ro
    depends_on: [prometheus]

volumes:
  prometheus:
