# Sends this machine's jobs to Honeycomb.
# Needs HONEYCOMB_API_KEY. Optional: HONEYCOMB_ENDPOINT, HONEYCOMB_METRICS_DATASET.
# Run (v0.144.0 or later): otelcol-contrib --config collector-config/honeycomb.yaml

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 127.0.0.1:4317
      http:
        endpoint: 127.0.0.1:4318

processors:
  memory_limiter: # the training job needs this machine's memory
    check_interval: 1s
    limit_mib: 512
  resourcedetection: # adds host.name, which the Python SDK leaves out
    detectors: [system]
    override: false
    system:
      hostname_sources: [os]

exporters:
  otlp_http/traces:
    endpoint: ${env:HONEYCOMB_ENDPOINT:-https://api.honeycomb.io}
    headers:
      x-honeycomb-team: ${env:HONEYCOMB_API_KEY}
    sending_queue:
      batch: {}
  otlp_http/metrics:
    endpoint: ${env:HONEYCOMB_ENDPOINT:-https://api.honeycomb.io}
    headers:
      x-honeycomb-team: ${env:HONEYCOMB_API_KEY}
      # Accounts that store metrics as events file them under unknown_metrics without this.
      x-honeycomb-dataset: ${env:HONEYCOMB_METRICS_DATASET:-matcha-metrics}
    sending_queue:
      num_consumers: 1 # one request at a time, or the points of a series can overtake each other
      batch: {}

service:
  telemetry:
    metrics:
      level: none # or the collector opens port 8888 for its own metrics
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, resourcedetection]
      exporters: [otlp_http/traces]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, resourcedetection]
      exporters: [otlp_http/metrics]
