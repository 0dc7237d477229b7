# Output files, the script's copy, its arguments and its exit code.
show() { for file in "$@"; do echo "$file: $(cat "$file")"; done | sed -E "s/\b0*$job\b/JOB/g; s/$(id -un)/USER/"; }
run() { job=$(sbatch --parsable -W "$@"); echo "exits with $?"; }
both='echo out; echo err >&2'
run --wrap "$both; exit 3"
show slurm-*
run -J name -o 'a-%x-%u-%9j-%A-%a-%n-%2t-%s-%%' -e 'b-%J' --wrap "$both"
show a-* b-*
echo old | tee kept >emptied
run -o kept --open-mode append --wrap 'echo new'
run -o emptied -i kept --wrap 'wc -l'
show kept emptied
mkdir folder
run -D folder -o here --wrap 'basename "$PWD"'
show folder/here
printf '#!/bin/bash -e\n#SBATCH -o arguments\necho "$1|$2|${0##*/}"\nfalse\necho not reached\n' >script
run script 'a b' --hold
show arguments
run -o piped <<'END'
#!/bin/sh
echo from standard input
END
show piped
first=$(sbatch --parsable --hold script one two)
echo garbage >script
mkfifo ended
sbatch -Q -d "afternotok:$first" -o /dev/null --wrap ': >ended'
scontrol release "$first"
cat ended
show arguments
