# How ranks are laid out, bound to GPUs, signalled and reported.
run() { sbatch -Q -W -o out -e err "$@"; cat out; }
gpus='srun -l printenv CUDA_VISIBLE_DEVICES | sort'
sizes='echo $SLURM_NTASKS $SLURM_NTASKS_PER_GPU $SLURM_TASKS_PER_NODE $SLURM_JOB_CPUS_PER_NODE $SLURM_GPUS_ON_NODE'
run --gpus 2 --ntasks-per-gpu 2 --wrap "$sizes; $gpus"
run -N2 --gres gpu:2 --ntasks-per-gpu 1 --wrap "$sizes; $gpus"
run -n4 --ntasks-per-gpu 2 --wrap "$sizes"
run -N1 -n2 --gpus-per-task 1 --gpu-bind none --wrap 'srun sh -c "echo \${CUDA_VISIBLE_DEVICES-0,1}"'
run -N2 --ntasks-per-node 2 --wrap 'srun -l -m cyclic sh -c "echo \$SLURMD_NODENAME \$SLURM_LOCALID \$SLURM_GTIDS" | sort'
run -N1 -n12 --overcommit --wrap 'echo $SLURM_JOB_CPUS_PER_NODE; srun echo rank | wc -l'
run -w node1 --mem 0 --wrap 'scontrol show node node1 | grep -o "AllocMem=[0-9]*"'
run -N2 --wrap 'srun sh -c "exit \$((SLURM_PROCID * 3))"; srun -N1 -n1 -w node1 sh -c "kill -9 \$\$"; true'
grep 'task .:' err
run -N2 --wrap 'srun --wait 1 sh -c "[ \$SLURM_PROCID = 0 ] || exec sleep 600"; echo "the wait has ended"'
run -n2 -N1 --gres gpu:2 --wrap 'for step in 1 2; do srun -t 5 -n1 --exclusive --mem 1 sh -c "mkdir alone && echo \$SLURM_CPUS_ON_NODE && rmdir alone" & done; wait'
SLURM_PARTITION=gpu SLURM_GPUS=1 srun printenv SLURM_JOB_PARTITION SLURM_GPUS_ON_NODE

mkfifo started signalled
cat >script <<'END'
#!/bin/sh
trap 'echo script >signalled' USR1
srun sh -c 'trap "echo step >signalled" USR1; : >started; while :; do sleep 600 & wait; done'
END
job=$(sbatch --parsable -w node2 -J own --gres gpu:1 -o /dev/null script)
cat started
scancel -s USR1 "$job"
cat signalled
srun --jobid "$job" --overlap sh -c 'echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $((SLURM_JOB_ID - $0))' "$job"
scancel "$job"
