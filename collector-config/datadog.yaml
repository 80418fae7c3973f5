# Sends this machine's jobs to Datadog's OTLP intake, with metrics converted to the deltas that it requires.
# Needs DD_API_KEY and DD_SITE. Start it before the job, or have the job send deltas, which pass through unchanged.
# Run (v0.154.0 or later): otelcol-contrib --config collector-config/datadog.yaml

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
  cumulativetodelta:
    # auto passes on the first point of every job that began after the collector did. keep would also count a
    # running job's whole energy a second time whenever the collector restarts.
    initial_value: auto
    # A series that is forgotten and then reappears is counted from zero again, so outlast a suspended job.
    max_staleness: 24h

exporters:
  otlp_http:
    endpoint: https://otlp.${env:DD_SITE}
    headers:
      dd-api-key: ${env:DD_API_KEY}
      # Datadog keeps one point per second and tag set, so processes need their resource to tell them apart.
      dd-otel-metric-config: '{"resource_attributes_as_tags": true}'
    sending_queue:
      num_consumers: 1 # one request at a time, or the points of a series can overtake each other
      batch:
        sizer: bytes
        min_size: 250000
        max_size: 500000 # the metrics intake refuses larger requests

service:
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
      processors: [memory_limiter, resourcedetection, cumulativetodelta]
      exporters: [otlp_http]
