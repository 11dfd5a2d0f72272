receivers:
  otlp:
    protocols:
      # All of the container's interfaces; compose.yaml publishes them on localhost only.
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}

exporters:
  otlphttp/tempo: {endpoint: "http://tempo:4318"}
  otlphttp/prometheus: {endpoint: "http://prometheus:9090/api/v1/otlp"}
  debug: {verbosity: detailed}

service:
  pipelines:
    traces: {receivers: [otlp], exporters: [otlphttp/tempo]}
    metrics: {receivers: [otlp], exporters: [otlphttp/prometheus]}
    # What matters in these is in Tempo too, as torch.stall spans.
    logs: {receivers: [otlp], exporters: [debug]}
