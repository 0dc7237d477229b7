# For `berth master --queues` or `berth up --queues`. The top level is the queue `root`.
max_time: 7d
queues:
  - name: research
    guaranteed: {gpus: 6}
    max: {gpus: 8, mem: 512G}
    weight: 2
    max_per_user: {gpus: 6}
    default_per_gpu: {cpus: 4, mem: 64G}
    default_time: 24h
    queues:
      - name: vision
        guaranteed: {gpus: 4}
        max: {gpus: 4}
      - name: speech
  - name: interactive
    guaranteed: {gpus: 2}
    preemption_delay: 5s
    max_time: 4h
  # With no guarantee, it runs on what the others leave idle.
  - name: default
