# salloc, srun as a job of its own, and sinfo.
srun -Q -N2 -n3 -l sh -c 'echo $SLURMD_NODENAME $SLURM_NTASKS $SLURM_JOB_NAME $SLURM_JOB_NODELIST' | sort
echo input | srun -Q -w node2 --gres gpu:2 sh -c 'cat; echo $CUDA_VISIBLE_DEVICES ${PWD:+here}; exit 4' 2>/dev/null
echo "exits with $?"
salloc -Q -N2 --exclusive -J own sh -c '
  echo $SLURM_JOB_NODELIST $SLURM_JOB_NAME ${SLURM_PROCID-no rank}
  srun printenv SLURMD_NODENAME | sort
  sinfo -p gpu
  sinfo -p gpu -N -h -o "%N %P %T %c %m %G"
  exit 6'
echo "exits with $?"
