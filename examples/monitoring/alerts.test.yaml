# For `promtool test rules`. All is well for an hour, and then everything goes wrong.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'berth_leader', values: 1x60 0x60}
      - {series: 'berth_agent_connected{agent="a"}', values: 1x60 0x60}
      - {series: 'berth_agent_connected{agent="drained"}', values: 0x120}
      - {series: 'berth_agent_draining{agent="a"}', values: 0x120}
      - {series: 'berth_agent_draining{agent="drained"}', values: 1x120}
      - {series: 'berth_agent_host_fault{agent="a"}', values: 0x60 1x60}
      - {series: 'berth_agent_gpu_problem{agent="a"}', values: 0x60 1x60}
      - {series: 'berth_agent_gpu_problem{agent="drained"}', values: 1x120}
      - {series: 'berth_gpu_state{agent="a",uuid="GPU-1",state="QUARANTINED"}', values: 0x60 1x60}
      - {series: 'berth_gpu_state{agent="a",uuid="GPU-1",state="FREE"}', values: 1x60 0x60}
      - {series: 'berth_queue_reload_failed', values: 0x60 1x60}
      - {series: 'berth_idle_gpus_wanted', values: 0x60 2x60}
      - {series: 'berth_task_failures_total{reason="GPU_FAULT"}', values: 0x60 0+1x60}
      - {series: 'berth_task_failures_total{reason="EXIT_CODE"}', values: 0+9x120}
      - {series: 'berth_task_wait_seconds_bucket{le="14400"}', values: 0+1x60 60x60}
      - {series: 'berth_task_wait_seconds_bucket{le="86400"}', values: 0+1x60 60+99x60}
      - {series: 'berth_task_wait_seconds_bucket{le="+Inf"}', values: 0+1x60 60+99x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 59m, exp_samples: []}
    alert_rule_test:
      - alertname: BerthHasNoLeader
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No master leads, so no job can be submitted or placed."}
      - alertname: BerthAgentAway
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: warning, agent: a}
            exp_annotations: {summary: "The agent a is not connected."}
      - alertname: BerthHostFault
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: warning, agent: a}
            exp_annotations: {summary: "a takes no tasks; `berth agents` says why."}
      - alertname: BerthGpuProblem
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: warning, agent: a}
            exp_annotations: {summary: "The driver or a GPU of a cannot be read."}
      - alertname: BerthGpuQuarantined
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: warning, agent: a, uuid: GPU-1, state: QUARANTINED}
            exp_annotations: {summary: "GPU-1 on a is quarantined."}
      - alertname: BerthQueueReloadFailed
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The queue file is wrong, and the master will not start with it."}
      - alertname: BerthIdleGpusAreWanted
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: "Granted GPUs are idle while jobs wait."}
      - alertname: BerthTasksAreBeingLost
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: warning, reason: GPU_FAULT}
            exp_annotations: {summary: "More than five attempts in an hour have ended with GPU_FAULT."}
      - alertname: BerthWaitsAreLong
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: "Half of the tasks wait for over four hours."}
