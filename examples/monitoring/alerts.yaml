# Alert rules for Prometheus. Add this file to its `rule_files`.
groups:
  - name: berth
    rules:
      - alert: BerthHasNoLeader
        expr: absent(berth_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No master leads, so no job can be submitted or placed."
      - alert: BerthAgentAway
        expr: berth_agent_connected == 0 unless berth_agent_draining == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent {{ $labels.agent }} is not connected."
      - alert: BerthHostFault
        expr: berth_agent_host_fault == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} takes no tasks; `berth agents` says why."
      - alert: BerthGpuProblem
        expr: berth_agent_gpu_problem == 1 unless berth_agent_draining == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The driver or a GPU of {{ $labels.agent }} cannot be read."
      - alert: BerthGpuQuarantined
        expr: berth_gpu_state{state="QUARANTINED"} == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.uuid }} on {{ $labels.agent }} is quarantined."
      - alert: BerthQueueReloadFailed
        expr: berth_queue_reload_failed == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The queue file is wrong, and the master will not start with it."
      - alert: BerthIdleGpusAreWanted
        expr: berth_idle_gpus_wanted > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Granted GPUs are idle while jobs wait."
      - alert: BerthTasksAreBeingLost
        expr: sum by (reason) (increase(berth_task_failures_total{reason=~"EXECUTOR_LOST|HOST_FAULT|GPU_FAULT|AGENT_REBOOTED"}[1h])) > 5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "More than five attempts in an hour have ended with {{ $labels.reason }}."
      - alert: BerthWaitsAreLong
        expr: histogram_quantile(0.5, sum by (le) (rate(berth_task_wait_seconds_bucket[6h]))) > 14400
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Half of the tasks wait for over four hours."
