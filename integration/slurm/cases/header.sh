# How a header is read, and what overrides it.
try() {
  printf "#!/bin/sh\n$1\n" >script
  shift
  if job=$(sbatch --parsable --hold "$@" script 2>/dev/null); then
    squeue -h -j "$job" -o '%j|%l|%k|%C|%D|%r'
    scancel "$job"
  else
    echo "exits with $?"
  fi
}
try '#SBATCH -J "a b" # c\n#SBATCH --comment=x#y --time=1-2'
try '#SBATCH -J a#b -t 9\n\n  # c\n #SBATCH -c 2\n#SBATCH -c3\necho\n#SBATCH -c4'
try "#SBATCH -J 'a \\\\\"b'c -t 0\n#SBATCH-c2\n##SBATCH -N2\n#sbatch -N2"
try '#SBATCH --job-n=short --cpus-per-t 2 --nodes=2 --tasks-per-node 2 -t90:30'
for time in 5 0:10 2:03:04 1-2:3 1-0:0:1 UNLIMITED 1h; do try "#SBATCH -t $time"; done
for line in '-J "a' '-J a b' '--time = 5' --nonsense --n=1 --mem=1.5G '--mem=1 --mem-per-cpu=1' \
  '-p nowhere' '-c1\r'; do
  try "#SBATCH $line"
done
try '#SBATCH -J first\n#SBATCH -J header'
export SBATCH_JOB_NAME=variable
try '#SBATCH -J header'
try '#SBATCH -J header' -J flag
echo 'echo no interpreter' | sbatch 2>/dev/null
echo "exits with $?"
