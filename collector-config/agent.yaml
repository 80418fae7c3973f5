# Runs on every node of a cluster: takes its jobs' telemetry, adds host.name and forwards to gateway.yaml over TLS.
# Needs GATEWAY_ENDPOINT and GATEWAY_TOKEN. Optional: GATEWAY_CA_FILE.
# Run (v0.144.0 or later): otelcol-contrib --config collector-config/agent.yaml

extensions:
  bearertokenauth:
    token: ${env:GATEWAY_TOKEN}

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
  otlp_grpc:
    endpoint: ${env:GATEWAY_ENDPOINT}
    tls:
      ca_file: ${env:GATEWAY_CA_FILE:-} # empty: trust the system's authorities
    auth:
      authenticator: bearertokenauth
    retry_on_failure:
      max_elapsed_time: 0s # never give up; the queue's size is the bound
    sending_queue:
      sizer: bytes
      queue_size: 67108864 # 64 MiB
      num_consumers: 1 # one request at a time, or the points of a series can overtake each other
      batch:
        sizer: bytes
        flush_timeout: 1s
        min_size: 250000
        max_size: 500000 # as the gateway's, which can send the pieces of a larger batch out of order

service:
  extensions: [bearertokenauth]
  telemetry:
    metrics:
      level: none # or the collector opens port 8888 for its own metrics
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, resourcedetection]
      exporters: [otlp_grpc]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, resourcedetection]
      exporters: [otlp_grpc]
