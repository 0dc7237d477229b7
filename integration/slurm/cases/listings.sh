# What squeue, sinfo, sacct and scontrol say of jobs, nodes and partitions.
mkfifo started
printf '#!/bin/sh\n: >started; exec sleep 600\n' >job.sh
running=$(sbatch --parsable -p gpu -J runs -N2 --ntasks-per-node 2 --gres gpu:2 --mem 1G -t 30 --comment note -e 'err-%j' job.sh x y)
cat started
array=$(sbatch --parsable -p gpu -J many -H -a 1-4,7,9-10%2 -c2 --mem 200 -x node2 --wrap true)
# Leaves out what differs from run to run.
same() { "$@" | sed -E "s|$PWD|DIR|g; s/(^ *|JobId=|err-|slurm-)$running\b/\1RUNS/g; s/(^ *|JobId=)$array(\b|_)/\1MANY\2/g"; }
keys() { wanted=$1; shift; same scontrol "$@" | tr ' ' '\n' | grep -E "^($wanted)="; }

same squeue -o '%i|%K|%j|%c|%m|%b|%B|%x|%f|%y|%o|%Z|%R'
same squeue -O 'JobArrayID:|,Name:5,StateCompact:.4|,tres-alloc:45,TimeLimit,NumCPUs:3' -t R
squeue -h -S -j -o %j; squeue -h -S j -o %j; squeue -h -w node2 -o %j
scancel "${array}_[1-2]"
same squeue -h -j "$array" -o %i; same squeue -h -j "${array}_7" -o %i

job='JobId|ArrayJobId|ArrayTaskId|ArrayTaskThrottle|JobName|JobState|Reason|Dependency|Restarts|TimeLimit'
keys "$job|Partition|NodeList|BatchHost|NumNodes|NumCPUs|TRES|MinMemoryNode|Command|WorkDir|Comment|Std...?|TresPerNode" show job "$running"
scontrol update jobid="$array" ArrayTaskThrottle=3
keys "$job|ExcNodeList" -o show job="$array"
keys 'NodeName|CPUAlloc|CPUTot|Gres|RealMemory|AllocMem|State|CfgTRES|AllocTRES|AvailableFeatures' show node node2
keys 'PartitionName|Default|MaxNodes|MaxTime|Nodes|State|TotalCPUs|TotalNodes|TRES' show partition gpu
scontrol show config | grep -E '^(MaxArraySize|MinJobAge|GresTypes|KillWait) '
for what in 'job 99999' 'node none' 'partition none'; do scontrol show $what >/dev/null 2>&1; echo "$what: $?"; done

for options in '' -s -N '-t idle' '-t mix,alloc -h' '-o %C|%F|%A|%f|%E|%G|%z|%m' '-O Gres:8,GresUsed:10,AllocMem,StateLong:.9,NodeList:'; do
  sinfo -p gpu $options
done
sinfo -p gpu -l | tail -n +2; sinfo -p gpu -Nl | tail -n +2

for change in TimeLimit=20 timelimit=+5 'TimeLimit+=1:00:00' TimeLimit=-2 JobName=renamed; do
  scontrol update JobId="$running" $change && squeue -h -j "$running" -o '%l %j'
done
scontrol update job "$running" foo=1 2>/dev/null; echo "no such key: $?"
scancel "$running" "$array"

short=$(sbatch --parsable -W -p gpu -J short -w node1 -c2 --gres gpu:1 --mem 1G -t 5 --wrap 'exit 3')
# Slurm's accounting lags behind.
until [ "$(sacct -n -j "$short" | grep -cE '(short|batch) .*FAILED')" = 2 ]; do :; done
sacct -P -j "$short" -o jobid,jobname,partition,state,exitcode,reqmem,timelimitraw,ncpus,nodel | sed "s/^$short/SHORT/"
sacct -X -n -j "$short" -o 'alloctres%-50,workdir%-200' | sed "s|$PWD *|DIR|"
sacctmgr -n -s list user nobody format=account%25; echo "accounts: $?"
