# Which variables a script gets. Those that this leaves out differ between clusters, or are missing.
cat >script <<'END'
#!/bin/sh
env | grep -E '^(SLURM|ENVIRONMENT|MASTER_|PET_|NODE_RANK|OWN|ADDED)' |
  grep -vE '^SLURM_(CLUSTER_NAME|CONF|JOB_ACCOUNT|JOB_QOS|NODE_ALIASES|PRIO_PROCESS|TOPOLOGY|WORKING_CLUSTER|GET_USER_ENV|MEM_PER_CPU=256)' |
  sed -E 's/^(SLURM_(JOB_?ID|JOB_[UG]ID|JOB_USER|SUBMIT_[A-Z]*|TASK_PID))=.+/\1/' | LC_ALL=C sort
END
try() {
  echo "== $*"
  OWN=1 MASTER_PORT=5 sbatch -W -p gpu -o out "$@" script >/dev/null 2>&1
  cat out
}
try -w node2
try -N2 --ntasks-per-node 2 -c2 --gres gpu:2 --mem 1G -J name
try -n3 -N2 --gpus-per-task 1 --mem-per-cpu 100
try -w node1 -n2 --gpus 2 --cpus-per-gpu 2 --mem-per-gpu 100 --export ADDED=2
try -N2 --gpus-per-node 1 --export ALL,ADDED=2
try -x node1 -N1 -n1 --export OWN
try -w node2 --exclusive
