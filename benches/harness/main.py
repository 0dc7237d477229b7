"""Runs the named benchmarks, or all. `benches/compare` starts it, isolated from the host."""

import os
import platform
import sys
from pathlib import Path

from many_hosts import backlog, estimates, fleet, history
from one_host import batch, launch, memory, output
from processes import output_of
from profiles import profile
from setups import BERTH
from waste import cpu_jobs, gaps, handoff, preemption, pull, stranding

ALL = [stranding, cpu_jobs, pull, preemption, gaps, handoff]
ALL += [launch, batch, memory, output, fleet, backlog, estimates, history]
BENCHMARKS = {run.__name__: run for run in [*ALL, profile]}


def describe_machine() -> None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    print(f"{os.cpu_count()} cores, {', '.join(set(models))}, Linux {platform.release()}")
    for program in [BERTH, "crun", "runc", "slurmd"]:
        print(output_of([program, "--version" if program != "slurmd" else "-V"]).splitlines()[0])


def main(scratch: str, *names: str) -> None:
    if unknown := set(names) - set(BENCHMARKS):
        known = ", ".join(BENCHMARKS)
        sys.exit(f"error: no benchmark is called {min(unknown)}\n  help: choose from {known}")
    os.chdir(scratch)
    describe_machine()
    for name in names or BENCHMARKS:
        print(name, flush=True)
        BENCHMARKS[name]()


if __name__ == "__main__":
    main(*sys.argv[1:])
