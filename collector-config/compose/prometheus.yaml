# The Prometheus of compose.yaml. It scrapes nothing: the collector sends it OTLP.

rule_files:
  - ../prometheus/alerts.yaml
  - ../prometheus/usage.yaml

storage:
  tsdb:
    out_of_order_time_window: 30m # a collector's retries arrive late
