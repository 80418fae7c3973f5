# Takes telemetry from every node's agent.yaml and sends it to one OTLP/HTTP back end. It listens on the network,
# so it demands TLS and a token, and does not start without them.
# Needs GATEWAY_TOKEN, GATEWAY_CERT_FILE, GATEWAY_KEY_FILE, BACKEND_ENDPOINT and BACKEND_AUTH_VALUE.
# Optional: GATEWAY_LISTEN, BACKEND_AUTH_HEADER.
# Run (v0.144.0 or later): otelcol-contrib --config collector-config/gateway.yaml

extensions:
  bearertokenauth:
    token: ${env:GATEWAY_TOKEN}

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:GATEWAY_LISTEN:-0.0.0.0:4317}
        max_recv_msg_size_mib: 4
        tls:
          cert_file: ${env:GATEWAY_CERT_FILE}
          key_file: ${env:GATEWAY_KEY_FILE}
          reload_interval: 1h # picks up a renewed certificate
        auth:
          authenticator: bearertokenauth

processors:
  memory_limiter:
    check_interval: 1s
    limit_percentage: 75
    spike_limit_percentage: 15

exporters:
  otlp_http:
    endpoint: ${env:BACKEND_ENDPOINT}
    headers: # a list, because variables are not expanded in a mapping's keys
      - name: ${env:BACKEND_AUTH_HEADER:-Authorization}
        value: ${env:BACKEND_AUTH_VALUE}
    retry_on_failure:
      max_elapsed_time: 0s # never give up; the queue's size is the bound
    sending_queue:
      sizer: bytes
      queue_size: 268435456 # 256 MiB
      num_consumers: 1 # one request at a time, or the points of a series can overtake each other
      batch:
        sizer: bytes
        min_size: 250000
        max_size: 500000 # small enough for Datadog's metrics intake

service:
  extensions: [bearertokenauth]
  telemetry:
    metrics:
      level: none # or the collector opens port 8888 for its own metrics
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http]
