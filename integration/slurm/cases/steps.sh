# What srun starts, where, and with what.
cat >script <<'END'
#!/bin/bash
#SBATCH -N2 --ntasks-per-node 2 --gpus-per-node 2 -o out -e /dev/null
where='echo $SLURMD_NODENAME $SLURM_NODEID $SLURM_LOCALID $SLURM_PROCID/$SLURM_NTASKS $SLURM_GTIDS $SLURM_STEP_ID $SLURM_STEP_NODELIST $SLURM_STEP_TASKS_PER_NODE $SLURM_NNODES'
srun -l sh -c "$where" | sort
srun -n3 sh -c "$where" | sort
srun -N1 -n1 -w node2 sh -c "$where"
srun -n2 --gpus-per-task 1 -N1 -w node1 sh -c 'echo $SLURM_PROCID $CUDA_VISIBLE_DEVICES' | sort
mkdir folder; cd folder; export ADDED=1; unset OWN
srun -n2 sh -c 'echo ${PWD##*/} $ADDED ${OWN-unset} ${MASTER_ADDR-unset}'
echo input | srun -n2 -l cat | sort
srun -n2 -o 'rank-%t-%n' printenv SLURM_PROCID; grep . rank-*
srun -n2 -l -o shared echo line; sort shared; srun -N1 -n1 -o all echo not a file
srun sh -c 'exit $SLURM_PROCID'; echo "highest $?"
srun -n1 -N1 sh -c 'kill -9 $$'; echo "killed $?"
srun -n1 -N1 no-such-program; echo "missing $?"
srun -N3 true; echo "too many nodes $?"
srun -n9 true; echo "too many tasks $?"
srun -K sh -c '[ $SLURM_PROCID = 0 ] && exit 1; exec sleep 600' || echo "one has ended all"

# These two wait for each other, so they must run at once.
mkfifo meeting
srun -N1 -n2 --exact --mem 1 sh -c '[ $SLURM_PROCID = 1 ] || printenv SLURMD_NODENAME >meeting' &
srun -N1 -n2 --exact --mem 1 sh -c '[ $SLURM_PROCID = 1 ] || { cat meeting; printenv SLURMD_NODENAME; }' | sort
wait
scontrol show hostnames
END
OWN=1 sbatch -Q -W script
cat out
