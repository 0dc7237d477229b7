# Job arrays, and what sacct says of them.
cat >script <<'END'
#!/bin/sh
mkdir running || echo "two run at once"
echo "$SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT: $SLURM_ARRAY_TASK_MIN $SLURM_ARRAY_TASK_MAX $SLURM_ARRAY_TASK_STEP"
echo "$SLURM_JOB_ID" >>ids
rmdir running
[ "$SLURM_ARRAY_TASK_ID" != 4 ] || exit 7
END
array=$(sbatch --parsable -W -p gpu -w node2 -t 90 --array 1-7:3%1 script)
echo "exits with $?, and $(sort -u ids | wc -l) ids"
grep . slurm-* | sed "s/-${array}_/-ARRAY_/"
# Slurm's accounting lags behind.
while sacct -X -n -j "$array" | grep -qE 'RUNNING|PENDING'; do :; done
sacct -X -P -j "$array" -o jobid,jobname,state,exitcode,nodelist,timelimit,nnodes | sed "s/^${array}_/ARRAY_/" | LC_ALL=C sort
sacct -X -j "${array}_4" -o jobname%4,partition,state%-8,alloccpus,exitcode
sacct -X -n -p --name script -s failed -S now-1hour -E now -j "$array" -o state,exitcode

held=$(sbatch --parsable -H -a 3,5,8-9 -o 'out-%2a' --wrap 'echo ran')
scancel "${held}_5"
squeue -h -r -j "$held" -o '%K %t' | sort
mkfifo ended
sbatch -Q -d "afterany:$held" -o /dev/null --wrap 'ls out-* >ended'
scontrol release "$held" 2>/dev/null
cat ended
