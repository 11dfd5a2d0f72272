# Every alert has `service_name`, and one about a process also has `host_name`, for routing.
# A counter's series begins with its first event, which increase() cannot see, and a gap in the data
# must not make old events new. So a counter is compared with its last value before ten minutes ago.
groups:
  - name: torch-otel
    rules:
      - alert: TorchRecompilingAfterWarmup
        # A first compile has the cause `none`, and counts too.
        expr: |
          sum by (service_name, host_name, torch_run_id, torch_distributed_rank, torch_compile_cause) (
            (torch_compile_count_total{torch_compile_after_warmup="true", torch_compile_outcome!="skipped"}
              != last_over_time(torch_compile_count_total[6h] offset 10m))
            or (torch_compile_count_total{torch_compile_after_warmup="true", torch_compile_outcome!="skipped"}
              unless last_over_time(torch_compile_count_total[6h] offset 10m))
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.torch_run_id }} compiled after warm-up (cause: {{ $labels.torch_compile_cause }})"

      - alert: TorchEagerFallback
        expr: |
          sum by (service_name, host_name, torch_run_id, code_function_name) (
            (torch_cache_lookup_calls_total{torch_cache_lookup_result="eager"}
              != last_over_time(torch_cache_lookup_calls_total[6h] offset 10m))
            or (torch_cache_lookup_calls_total{torch_cache_lookup_result="eager"}
              unless last_over_time(torch_cache_lookup_calls_total[6h] offset 10m))
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.code_function_name }} runs eagerly in run {{ $labels.torch_run_id }}"

      - alert: TorchCompileStuck
        # A compile that finishes moves the count, so a long series of compiles is not stuck.
        expr: |
          max by (service_name, host_name, torch_run_id, torch_distributed_rank) (torch_compile_active) > 0
          unless on (torch_run_id, torch_distributed_rank) increase(torch_compile_count_total[5m]) > 0
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: "A compile in run {{ $labels.torch_run_id }} has been running for 20 minutes"

      - record: torch:compiles:total
        expr: |
          sum by (service_name, host_name, torch_run_id, torch_pipeline_stage, torch_distributed_rank) (
            torch_compile_count_total{torch_compile_kind="forward", torch_distributed_rank!=""})

      - alert: TorchRankDiverges
        # It is ahead of its peers, and goes on compiling. A single recompile is over too soon.
        expr: |
          (torch:compiles:total > on (torch_run_id, torch_pipeline_stage) group_left ()
            quantile by (torch_run_id, torch_pipeline_stage) (0.5, torch:compiles:total))
          and on (torch_run_id, torch_distributed_rank) (
            (torch_compile_count_total != last_over_time(torch_compile_count_total[6h] offset 10m))
            or (torch_compile_count_total unless last_over_time(torch_compile_count_total[6h] offset 10m)))
        for: 12m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.torch_distributed_rank }} of run {{ $labels.torch_run_id }} compiles more than its peers"

      - alert: TorchTelemetryDropped
        expr: |
          sum by (service_name, host_name, torch_run_id, reason) (
            (torch_otel_dropped_total
              != last_over_time(torch_otel_dropped_total[6h] offset 10m))
            or (torch_otel_dropped_total
              unless last_over_time(torch_otel_dropped_total[6h] offset 10m))
          ) > 0
        labels: {severity: info}
        annotations:
          summary: "Run {{ $labels.torch_run_id }} is dropping telemetry ({{ $labels.reason }})"

      - alert: TorchRequestStuck
        expr: max by (service_name, host_name, torch_run_id) (torch_stuck_request_active) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A request to {{ $labels.service_name }} is stuck; its torch.stall span has the stack"

  # Every rank's step takes as long, so ranks are compared by their own work, within a pipeline stage.
  - name: torch-otel-ranks
    rules:
      - record: torch:time:rate
        # A rank's time by category, in its steps and between them.
        expr: |
          sum by (service_name, host_name, torch_run_id, torch_pipeline_stage, torch_distributed_rank, category) (
            rate(torch_step_time_seconds_total[5m])
            or label_replace(rate(torch_between_steps_time_seconds_total[5m]), "between", "true", "", ""))

      - record: torch:steps:rate
        expr: |
          sum by (service_name, host_name, torch_run_id, torch_pipeline_stage, torch_distributed_rank) (
            rate(torch_step_duration_seconds_count{torch_distributed_rank!=""}[5m]) > 0)

      - record: torch:own_work:seconds_per_step
        expr: |
          sum without (category) (torch:time:rate{category!~"collective|compile|compile_wait|cpu_contention"})
          / torch:steps:rate
          and on (torch_run_id) torch:time:rate{category="collective"} > 0

      - record: torch:host_work:seconds_per_step
        # Where waits are not measured, ranks are compared by the time that cannot be a wait.
        expr: |
          sum by (service_name, host_name, torch_run_id, torch_pipeline_stage, torch_distributed_rank) (
            torch:time:rate{category="input"} or rate(torch_host_work_time_seconds_total[5m]))
          / torch:steps:rate
          unless torch:own_work:seconds_per_step

      - record: torch:step:seconds
        expr: sum without (category) (torch:time:rate) / torch:steps:rate

      - record: torch:host_work:lead
        expr: |
          torch:host_work:seconds_per_step - on (torch_run_id, torch_pipeline_stage) group_left () (
            quantile by (torch_run_id, torch_pipeline_stage) (0.5, torch:host_work:seconds_per_step)
              and count by (torch_run_id, torch_pipeline_stage) (torch:host_work:seconds_per_step) > 2
            or min by (torch_run_id, torch_pipeline_stage) (torch:host_work:seconds_per_step))

      - record: torch:least_excess:seconds_per_step
        # A smaller difference than 3 ms, or than 3% of a step, is not worth telling of.
        expr: |
          clamp_min(0.03 * max by (torch_run_id) (torch:step:seconds), 0.003)

      - record: torch:peers_work:seconds_per_step
        # Of two ranks the faster, so that a straggler is not its own measure.
        expr: |
          quantile by (service_name, torch_run_id, torch_pipeline_stage) (0.5, torch:own_work:seconds_per_step)
            and count by (service_name, torch_run_id, torch_pipeline_stage) (torch:own_work:seconds_per_step) > 2
          or min by (service_name, torch_run_id, torch_pipeline_stage) (torch:own_work:seconds_per_step)

      - record: torch:slow_rank:ratio
        expr: |
          torch:own_work:seconds_per_step
            / on (service_name, torch_run_id, torch_pipeline_stage) group_left () torch:peers_work:seconds_per_step >= 1.1
          and (torch:own_work:seconds_per_step
            - on (service_name, torch_run_id, torch_pipeline_stage) group_left () torch:peers_work:seconds_per_step)
            >= on (torch_run_id) group_left () torch:least_excess:seconds_per_step
          or torch:step:seconds / clamp_min(torch:step:seconds - torch:host_work:lead, 0.003)
          and torch:host_work:lead >= clamp_min(0.1 * torch:step:seconds, 0.003)

      - record: torch:stages_work:seconds_per_step
        expr: |
          quantile by (torch_run_id) (0.5, torch:peers_work:seconds_per_step)
            and count by (torch_run_id) (torch:peers_work:seconds_per_step) > 2
          or min by (torch_run_id) (torch:peers_work:seconds_per_step)

      - alert: TorchStraggler
        # When a quarter of the ranks are slow, no one of them is to blame.
        expr: |
          torch:slow_rank:ratio unless on (torch_run_id, torch_pipeline_stage) (
            (count by (torch_run_id, torch_pipeline_stage) (torch:slow_rank:ratio) > 1)
            >= count by (torch_run_id, torch_pipeline_stage) (torch:steps:rate) / 4)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.torch_distributed_rank }} of run {{ $labels.torch_run_id }} works {{ $value | humanize }} times as long as its peers"

      - alert: TorchHeavyStage
        expr: |
          torch:peers_work:seconds_per_step / on (torch_run_id) group_left () torch:stages_work:seconds_per_step >= 1.1
          and (torch:peers_work:seconds_per_step - on (torch_run_id) group_left () torch:stages_work:seconds_per_step)
            >= on (torch_run_id) group_left () torch:least_excess:seconds_per_step
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "Pipeline stage {{ $labels.torch_pipeline_stage }} of run {{ $labels.torch_run_id }} is heavier than the others"

      - alert: TorchEveryRankWaits
        # An average hides a slowest rank that changes, but then even the rank that waits least waits.
        expr: |
          min by (service_name, torch_run_id) (
            sum by (service_name, torch_run_id, torch_distributed_rank) (rate(torch_step_time_seconds_total{category="collective"}[5m]))
            / sum by (service_name, torch_run_id, torch_distributed_rank) (rate(torch_step_time_seconds_total[5m]) > 0)) > 0.15
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "Every rank of run {{ $labels.torch_run_id }} waits in collectives: work is uneven from step to step, or the network is slow"

  # A rank that only waits for another is never named. `torch-otel report` reasons in the same way.
  - name: torch-otel-hangs
    rules:
      - record: torch:stalled
        expr: |
          max by (service_name, host_name, instance, torch_run_id, torch_pipeline_stage, torch_distributed_rank, torch_stall_activity) (
            torch_stall_active) > 0

      - record: torch:stalled:stack
        # The digest of the rank's stack becomes a label, so that ranks can be grouped by it.
        expr: |
          count_values by (service_name, host_name, instance, torch_run_id, torch_pipeline_stage, torch_distributed_rank) ("stack",
            max by (service_name, host_name, instance, torch_run_id, torch_pipeline_stage, torch_distributed_rank) (torch_stall_stack) > 0)

      - record: torch:stalled:waiting
        expr: max without (torch_stall_activity) (torch:stalled{torch_stall_activity=~"collective|device"})

      - record: torch:stalled:explained
        expr: max by (torch_run_id) (torch:stalled{torch_stall_activity=~"compile|checkpoint|profiler|busy|input|idle"})

      - record: torch:stalled:culprit
        # In order: it is stuck in its DataLoader; it does not wait, while a peer with another stack
        # does; it is stuck in a step by itself; or a peer has finished the collective that it is in.
        expr: |
          max without (torch_stall_activity, torch_collective_group) (
            torch:stalled{torch_stall_activity="input"}
            or (torch:stalled{torch_stall_activity=~"other|between_steps"} and on (torch_run_id) torch:stalled:waiting
              unless ignoring (torch_stall_activity, stack) (torch:stalled:stack
                and on (torch_run_id, stack) (torch:stalled:stack and ignoring (stack) torch:stalled:waiting)))
            or torch:stalled{torch_stall_activity="other", torch_distributed_rank=""}
            or (torch:stalled{torch_stall_activity="other"} and on (torch_run_id) (
              torch:stalled{torch_stall_activity="idle"} or count by (torch_run_id) (torch:stalled) == 1))
            or (max by (service_name, host_name, instance, torch_run_id, torch_pipeline_stage, torch_distributed_rank, torch_collective_group) (
                torch_stall_awaited_collective) > 0)
              <= on (torch_run_id, torch_collective_group) group_left ()
                max by (torch_run_id, torch_collective_group) (torch_stall_finished_collective))

      - record: torch:stalled:elsewhere
        # It is not known to wait, and no other rank of its stage has its stack.
        expr: |
          max without (torch_stall_activity) (torch:stalled{torch_stall_activity=~"other|between_steps|unclear.*"})
          unless ignoring (stack) (torch:stalled:stack and on (torch_run_id, torch_pipeline_stage, stack)
            count by (torch_run_id, torch_pipeline_stage, stack) (torch:stalled:stack) > 1)

      - record: torch:stalled:collectives
        expr: |
          max by (service_name, host_name, instance, torch_run_id, torch_pipeline_stage, torch_distributed_rank) (torch_stall_collectives) > 0
          and torch:stalled:elsewhere

      - record: torch:stalled:odd_one
        # Where nothing else tells, it is the one rank that is elsewhere. Of two ranks, it is the one
        # that has enqueued fewer collectives. Either holds only once every rank has stopped.
        expr: |
          (torch:stalled:elsewhere and on (torch_run_id) count by (torch_run_id) (torch:stalled:elsewhere) == 1
            or (torch:stalled:collectives < on (torch_run_id) group_left () max by (torch_run_id) (torch:stalled:collectives)
              and on (torch_run_id) count by (torch_run_id) (torch:stalled) == 2))
          and ignoring (stack) torch:stalled:stack
          and on (torch_run_id) torch:stalled{torch_stall_activity=~"other|unclear|collective|device"}
          unless on (torch_run_id) (torch:stalled:culprit or torch:stalled:explained
            or count by (torch_run_id) (torch:stalled) < max by (torch_run_id) (torch_stall_world_size))

      - alert: TorchRankHangs
        expr: torch:stalled:culprit or torch:stalled:odd_one
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Rank {{ $labels.torch_distributed_rank }} of run {{ $labels.torch_run_id }} makes no progress; its torch.stall span has the stack"

      - alert: TorchAllRanksWait
        expr: |
          count by (service_name, torch_run_id) (torch:stalled{torch_stall_activity=~"collective|device|unclear|other"})
          unless on (torch_run_id) (torch:stalled:culprit or torch:stalled:odd_one or torch:stalled:explained)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Run {{ $labels.torch_run_id }} is stuck, and no rank stands out; compare the stacks in its ranks' torch.stall spans"
