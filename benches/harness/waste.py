"""Benchmarks of the GPU time that is lost while jobs want it."""

import os
import random
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

from processes import Command, daemon, output_of, wait_until
from report import at_least, at_most, figure
from setups import BASELINE, BERTH, GPUS, Master, berth, berth_master, new_folder, slurm

HOSTS = ("node1", "node2", "node3", "node4")
SIZES = [1] * 8 + [2] * 4 + [4] * 4 + [8] * 3 + [16]


def stranding() -> None:
    if trace := os.environ.get("TRACE"):
        subprocess.run([os.environ["STRANDING"], trace], check=True)
    else:
        print("  skipped: set TRACE to a trace's folder")


def handoff() -> None:
    """Each task only reads the clock, so the figure includes the start and the exit of `date`."""

    def gaps_ms(master: Master) -> list[float]:
        words = ["--tasks", "100", "--gpus", "1", "--mem", "256M", "--", "date", "+%s.%N"]
        job = output_of(master.command("submit", *words))
        output_of(master.command("wait", job))
        times = sorted(map(float, output_of(master.command("logs", job)).split()))
        return [(later - earlier) * 1000 for earlier, later in pairwise(times)]

    with ExitStack() as stack:
        programs = [BERTH, BASELINE] if BASELINE else [BERTH]
        masters = [stack.enter_context(berth(path, "--gpu-devices=0"))[0] for path in programs]
        turns = [[median(gaps_ms(master)) for master in masters] for _ in range(9)]
    own, *base = (median(times) for times in zip(*turns))
    figure("from one task on a GPU to the next", own, "ms")
    for other in base:
        at_most("berth / baseline", own / figure("the baseline", other, "ms"), 0.5)


@dataclass
class Job:
    gpus: int
    seconds: int
    limit_minutes: int

    @property
    def hosts(self) -> int:
        return max(1, self.gpus // GPUS)

    @property
    def gpus_a_host(self) -> int:
        return self.gpus // self.hosts


def run_all(jobs: list[Job], submit: Callable[[Job, str], Command]) -> tuple[float, float]:
    """Returns the percentage of GPU time in use, and the mean wait of the largest jobs."""
    folder = new_folder()
    began = time.time()
    submitted = []
    for number, job in enumerate(jobs):
        submitted.append(time.time())
        output_of(
            submit(job, f"cd {folder}; touch start{number}; sleep {job.seconds}; touch end{number}")
        )
    wait_until(lambda: len(list(folder.glob("end*"))) == len(jobs), pause=1)
    span = max(path.stat().st_mtime for path in folder.glob("end*")) - began
    used = sum(job.gpus * job.seconds for job in jobs)
    largest = [number for number, job in enumerate(jobs) if job.gpus == max(SIZES)]
    waits = [Path(folder, f"start{n}").stat().st_mtime - submitted[n] for n in largest]
    return 100 * used / (len(HOSTS) * GPUS * span), mean(waits)


def gaps() -> None:
    """The time limits are whole minutes, since Slurm has no shorter ones."""
    draw = random.Random(1)
    jobs = [Job(draw.choice(SIZES), draw.randint(1, 20), draw.randint(1, 3)) for _ in range(300)]

    with berth_master(new_folder()) as master, ExitStack() as stack:
        for host in HOSTS:
            flags = [f"--name={host}", f"--state-dir={master.folder / host}"]
            flags += [f"--simulate-gpus={GPUS}", "--resources=cpus:64"]
            stack.enter_context(daemon(master.command("agent", *flags), master.folder / "log"))
        output_of(master.command("run", "--quiet", f"--nodes={len(HOSTS)}", "true"))

        def submit(job: Job, script: str) -> Command:
            shape = [f"--gpus={job.gpus_a_host}", f"--time={job.limit_minutes}m"]
            shape += [f"--nodes={job.hosts}"] if job.hosts > 1 else []
            return master.command("submit", *shape, "--", "sh", "-c", script)

        own = run_all(jobs, submit)
        wait_until(lambda: output_of(master.command("ps", "--json")) == "[]")

    def sbatch(job: Job, script: str) -> Command:
        shape = [f"--nodes={job.hosts}", f"--gres=gpu:{job.gpus_a_host}"]
        return ["sbatch", *shape, f"--time={job.limit_minutes}", "-o/dev/null", "--wrap", script]

    with slurm("slurm-backfill.conf", HOSTS):
        peer = run_all(jobs, sbatch)
    for name, (in_use, wait) in [("berth", own), ("Slurm", peer)]:
        figure(f"{name}, GPU time in use", in_use, "%")
        figure(f"{name}, mean wait of the jobs of {max(SIZES)} GPUs", wait, "s")
    at_least("in use, berth / Slurm", own[0] / peer[0], 1)
    at_most("wait, berth / Slurm", own[1] / peer[1], 1)
