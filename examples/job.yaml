# berth run -f examples/job.yaml
name: sweep
tasks: 3
max-running: 2
gpus: 1
mem: 256M
time: 10m
retries: 1
env:
  RATES: 0.10 0.03 0.01
command:
  - sh
  - -c
  - echo "task $BERTH_TASK_INDEX tries a rate of $(echo $RATES | cut -d' ' -f$((BERTH_TASK_INDEX + 1)))"
