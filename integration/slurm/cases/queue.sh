# squeue, scancel, scontrol and dependencies.
list() { squeue "$@" | sed -E 's/^ *[0-9]+ /ID /'; }
mkfifo started signalled
running=$(sbatch --parsable -p gpu -J runs -N2 -t 1-0 -o /dev/null \
  --wrap 'trap "echo USR1 >signalled" USR1; : >started; while :; do sleep 600 & wait; done')
cat started
sbatch -Q -p gpu -J held -H --comment 'a note' --wrap true
sbatch -Q -p gpu -J later -b now+1hour --wrap true
sbatch -Q -p gpu -J runs -d singleton -o /dev/null --wrap 'echo the second runs >started'
squeue -n nothing
list -o '%i %.9P|%3j|%.8T %t %D %l %N %k' -n runs -t running
list -h --me -t PD -n held,later -o '%j %R %k' | sort
list -h -t PD -n runs -o '%j %t'
list -h -p gpu -u nobody
scancel -b -s USR1 "$running"
cat signalled
scancel -n held
scancel -n later -t PENDING
list -h -n held,later -t all -o '%j %T' | sort
scancel "$running"
cat started
for command in 'squeue -j 99999' 'scancel 99999' scancel; do $command 2>/dev/null; echo "$command: $?"; done
scontrol show hostnames 'a[08-10,3],b,c[1-2]x[1-2]'
scontrol show hostlist a1,a2,a4,b,a01,a02,a9,a10
