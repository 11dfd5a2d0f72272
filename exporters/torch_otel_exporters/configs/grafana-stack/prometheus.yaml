rule_files: [alerts.yaml]

otlp:
  # The alerts and the dashboard group by these.
  promote_resource_attributes: [service.name, host.name, torch.run.id, torch.distributed.rank, torch.pipeline.stage]

storage:
  tsdb:
    out_of_order_time_window: 30m  # for data that waited in a spool
