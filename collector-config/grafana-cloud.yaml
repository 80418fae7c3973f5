# Sends this machine's jobs to Grafana Cloud.
# Needs GRAFANA_CLOUD_OTLP_ENDPOINT, GRAFANA_CLOUD_INSTANCE_ID and GRAFANA_CLOUD_API_TOKEN.
# Run (v0.144.0 or later): otelcol-contrib --config collector-config/grafana-cloud.yaml

extensions:
  basicauth:
    client_auth:
      username: ${env:GRAFANA_CLOUD_INSTANCE_ID}
      password: ${env:GRAFANA_CLOUD_API_TOKEN}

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
  otlp_http:
    endpoint: ${env:GRAFANA_CLOUD_OTLP_ENDPOINT}
    auth:
      authenticator: basicauth
    sending_queue:
      num_consumers: 1 # one request at a time, or the points of a series can overtake each other
      batch: {}

service:
  extensions: [basicauth]
  telemetry:
    metrics:
      level: none # or the collector opens port 8888 for its own metrics
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, resourcedetection]
      exporters: [otlp_http]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, resourcedetection]
      exporters: [otlp_http]
