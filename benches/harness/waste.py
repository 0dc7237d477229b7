"""Benchmarks of the GPU time that is lost while jobs want it."""

import json
import os
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

from processes import Command, daemon, output_of, wait_until
from registry import slow_registry
from report import at_least, at_most, figure
from setups import BASELINE, BERTH, GPUS, Master, berth, berth_master, new_folder, slurm

HOSTS = ("node1", "node2", "node3", "node4")
SIZES = [1] * 8 + [2] * 4 + [4] * 4 + [8] * 3 + [16]
BUILDS = {"berth": BERTH} | ({"the baseline": BASELINE} if BASELINE else {})
QUEUES = """
preemption_delay: 2s
queues: [{name: a, guaranteed: {gpus: 4}}, {name: b, guaranteed: {gpus: 4}}]
"""


@contextmanager
def cluster(program: str, hosts: int, gpus: int, cpus: int, *flags: str) -> Iterator[Master]:
    """A master with those flags, and agents with simulated GPUs."""
    with berth_master(new_folder(), program, *flags) as master, ExitStack() as stack:
        for host in HOSTS[:hosts]:
            own = [f"--name={host}", f"--state-dir={master.folder / host}"]
            own += [f"--simulate-gpus={gpus}", f"--resources=cpus:{cpus}"]
            stack.enter_context(daemon(master.command("agent", *own), master.folder / "log"))
        wait_until(lambda: len(json_of(master, "agents")) == hosts)
        yield master
        for job in json_of(master, "ps"):
            subprocess.run(master.command("kill", str(job["id"])), capture_output=True, check=False)
        wait_until(lambda: not json_of(master, "ps"))


def json_of(master: Master, *words: str) -> Any:
    return json.loads(output_of(master.command(*words, "--json")))


def state_times(master: Master, job: str) -> dict[str, float]:
    """When the job's first task first had each state that it has had."""
    history = json_of(master, "show", job)["tasks"][0]["history"]
    return {e["state"]: datetime.fromisoformat(e["time"]).timestamp() for e in reversed(history)}


def submit_to(master: Master, words: str) -> str:
    return output_of(master.command("submit", *words.split()))


def stranding() -> None:
    if trace := os.environ.get("TRACE"):
        subprocess.run([os.environ["STRANDING"], trace], check=True)
    else:
        print("  skipped: set TRACE to a trace's folder")


def cpu_jobs() -> None:
    """Tasks of one queue take every CPU, and another queue asks for a GPU of its guarantee."""
    patience = 20
    Path("queues.yaml").write_text(QUEUES)
    for name, program in BUILDS.items():
        with cluster(program, 3, 4, 32, "--queues=queues.yaml") as master:
            submit_to(master, "--queue a --tasks 3 --cpus 32 sleep 1h")
            job = submit_to(master, "--queue b --gpus 1 true")
            time.sleep(patience)
            times = state_times(master, job)
        if "TASK_RUNNING" in times:
            wait = times["TASK_RUNNING"] - times["TASK_PENDING"]
            figure(f"{name}, the wait, with a preemption_delay of 2 s", wait, "s")
        else:
            figure(f"{name}, still waiting after", patience, "s")


def pull() -> None:
    """A job of 8 GPUs needs its image, and 20 jobs of 8 GPUs and one second wait behind it."""
    with slow_registry() as image:
        for name, program in BUILDS.items():
            with cluster(program, 1, GPUS, 64) as master:
                job = submit_to(master, f"--gpus {GPUS} --image {image}")
                words = f"--gpus {GPUS} --time 2s --grace 0s sleep 1"
                others = [submit_to(master, words) for _ in range(20)]
                output_of(master.command("wait", job))
                times = state_times(master, job)
                began = times["TASK_RUNNING"]
                ends = [state_times(master, other).get("TASK_FINISHED", began) for other in others]
            figure(f"{name}, from submission to running", began - times["TASK_PENDING"], "s")
            figure(f"{name}, of that with its GPUs held", began - times["TASK_STAGING"], "s")
            figure(f"{name}, other jobs run meanwhile", sum(end < began for end in ends))


def preemption() -> None:
    """A job needs 2 GPUs of a full host, where the small tasks are old and the large one is new."""
    Path("queues.yaml").write_text(QUEUES)
    for name, program in BUILDS.items():
        with cluster(program, 1, GPUS, 64, "--queues=queues.yaml") as master:
            jobs = {submit_to(master, "--queue a --gpus 1 sleep 1h"): 1 for _ in range(4)}
            time.sleep(20)
            jobs[submit_to(master, "--queue a --gpus 4 sleep 1h")] = 4
            output_of(master.command("wait", submit_to(master, "--queue b --gpus 2 true")))
            lost = 0.0
            for job, gpus in jobs.items():
                times = state_times(master, job)
                lost += gpus * (
                    times.get("TASK_KILLED", times["TASK_RUNNING"]) - times["TASK_RUNNING"]
                )
        figure(f"{name}, the victims' work", lost, "GPU-seconds")


def handoff() -> None:
    """Each task only reads the clock, so the figure includes the start and the exit of `date`."""

    def gaps_ms(master: Master) -> list[float]:
        words = ["--tasks", "100", "--gpus", "1", "--mem", "256M", "--", "date", "+%s.%N"]
        job = output_of(master.command("submit", *words))
        output_of(master.command("wait", job))
        times = sorted(map(float, output_of(master.command("logs", job)).split()))
        return [(later - earlier) * 1000 for earlier, later in pairwise(times)]

    with ExitStack() as stack:
        programs = BUILDS.values()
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

    with cluster(BERTH, len(HOSTS), GPUS, 64) as master:

        def submit(job: Job, script: str) -> Command:
            shape = [f"--gpus={job.gpus_a_host}", f"--time={job.limit_minutes}m"]
            shape += [f"--nodes={job.hosts}"] if job.hosts > 1 else []
            return master.command("submit", *shape, "--", "sh", "-c", script)

        own = run_all(jobs, submit)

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
