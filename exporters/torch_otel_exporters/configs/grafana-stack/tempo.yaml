server:
  http_listen_port: 3200

distributor:
  max_attribute_bytes: 16384  # the default of 2,048 cuts stacks and tracebacks
  receivers:
    otlp:
      protocols:
        http: {endpoint: "0.0.0.0:4318"}

query_frontend:
  search:
    max_duration: 336h  # as long as traces are kept; the default allows searches over 168h

compactor:
  compaction:
    block_retention: 336h

storage:
  trace:
    backend: local
    wal:
      path: /var/tempo/wal
      # A search misses spans that began longer than this before they arrived, by default 2m.
      # Those of long compiles and hangs do, and so does what waited in a spool.
      ingestion_time_range_slack: 24h
    local: {path: /var/tempo/blocks}
