"""Benchmarks of one host, with real tasks."""

import json
import os
import time
from pathlib import Path
from statistics import median, quantiles

from processes import Command, descendants, mebibytes, output_of, time_command, wait_until
from report import at_least, at_most, figure
from setups import BASELINE, GPUS, HERE, Master, baseline, berth, floor, runtime, slurm


def launch() -> None:
    with berth() as (master, _), baseline() as other, slurm() as cluster:
        commands = {"berth run": master.launch(), "srun": cluster.launch(), "floor": floor(1, 1)}
        commands |= {f"{name} run": runtime(name) for name in ["crun", "runc"]}
        if other:
            commands["baseline"] = other.launch()
        time_interleaved(commands, turns=1, runs=5, pause=0)
        for how, times in [
            ("back to back", time_interleaved(commands, turns=10, runs=30, pause=0)),
            ("after 100 ms", time_interleaved(commands, turns=100, runs=1, pause=0.1)),
        ]:
            ms = {name: figure(f"{name}, {how}", median(times[name]), "ms") for name in times}
            at_most("berth / crun", ms["berth run"] / ms["crun run"], 0.6)
            at_most("berth / srun", ms["berth run"] / ms["srun"], 0.2)
            if other:
                at_most("berth / baseline", ms["berth run"] / ms["baseline"], 1)
            p99 = quantiles(times["berth run"], n=100, method="inclusive")[-1]
            at_most("berth's p99 / its median", p99 / ms["berth run"], 3)


def time_interleaved(
    commands: dict[str, Command], turns: int, runs: int, pause: float
) -> dict[str, list[float]]:
    """Runs each command `runs` times in each of `turns` turns, and returns the milliseconds.

    Taking turns spreads any drift in the machine's speed evenly over the commands.
    """
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(turns):
        for name, command in commands.items():
            for _ in range(runs):
                time.sleep(pause)
                times[name].append(time_command(command) * 1000)
    return times


def batch_beside_baseline() -> None:
    """Gives both the same tasks and no others, since a daemon's history affects its speed."""
    with baseline() as other:
        if other is None:
            return
        with berth() as (master, _):
            commands = {"berth": master.batch(1000), "baseline": other.batch(1000)}
            times = time_interleaved(commands, turns=15, runs=1, pause=0)
    own, base = (
        figure(f"{name}, in turns", 1e6 / median(times[name]), "a second") for name in times
    )
    at_least("berth / baseline", own / base, 1.5)


def batch() -> None:
    batch_beside_baseline()
    with berth() as (master, _), slurm() as cluster:
        times: dict[str, list[float]] = {"few": [], "floor": [], "many": []}
        for _ in range(3):
            for _ in range(3):
                times["few"].append(time_command(master.batch(1000)))
                times["floor"].append(time_command(floor(1000, GPUS)))
            times["many"].append(time_command(master.batch(10_000)))
        own, bare, many = map(median, times.values())
        figure("berth, 1,000 tasks", 1000 / own, "a second")
        figure("floor, 1,000 tasks", 1000 / bare, "a second")
        at_least("berth / floor", bare / own, 0.4)
        printed = output_of([os.environ["HYPERQUEUE_PYTHON"], "-B", f"{HERE}/hyperqueue_batch.py"])
        rate = figure("HyperQueue, 1,000 tasks", 1000 / float(printed.split()[-1]), "a second")
        at_least("berth / HyperQueue", 1000 / own / rate, 1)
        figure("berth, 10,000 tasks", many, "s")
        at_most("10,000 tasks / 1,000", many / own, 11)
        peer = figure("Slurm, 1,000 tasks", 1000 / cluster.batch_seconds(1000), "a second")
        at_least("berth / Slurm", 1000 / own / peer, 25)


def memory_of(master: Master, agent: int) -> tuple[float, float]:
    """In MiB: the resident memory of the idle agent, and the PSS of one task's executor and init."""
    tasks = 200
    idle = mebibytes(agent, "VmRSS")
    job = output_of(master.command("submit", "--tasks", str(tasks), "--", "sleep", "1h"))

    def states() -> set[str]:
        shown = json.loads(output_of(master.command("show", "--json", job)))
        return {task["state"] for task in shown["tasks"]}

    wait_until(lambda: states() == {"TASK_RUNNING"}, pause=0.2)
    ours = [pid for pid, name in descendants(agent) if name in ["berth-executor", "init"]]
    if len(ours) < 2 * tasks:
        raise RuntimeError(f"found only {len(ours)} executors and inits")
    each = sum(mebibytes(pid, "Pss") for pid in ours) / tasks
    output_of(master.command("kill", job))
    output_of(master.command("wait", job, "--state", "KILLED"))
    return idle, each


def memory() -> None:
    with berth() as (master, agent):
        idle, each = memory_of(master, agent)
    figure("idle agent, resident", idle, "MiB")
    at_most("executor and init, MiB of PSS a task, with 200", each, 1.5)
    with slurm() as cluster:
        time_command(cluster.launch())
        peer = figure("idle slurmd, resident", mebibytes(cluster.slurmd, "VmRSS"), "MiB")
    at_most("agent / slurmd", idle / peer, 2)
    if BASELINE:
        with berth(BASELINE) as (master, agent):
            base_idle, base_each = memory_of(master, agent)
        at_most("idle agent, berth / baseline", idle / base_idle, 1.1)
        at_most("a task, berth / baseline", each / base_each, 1.1)


def piped(wrapper: Command, mib: int) -> Command:
    """A command that pipes `mib` MiB out of `dd`, run under `wrapper`, and checks the count."""
    source = f"dd if=/dev/zero bs=64K count={mib * 16} status=none"
    return ["sh", "-c", f'[ "$("$@" {source} | wc -c)" = {mib << 20} ]', "sh", *wrapper]


def output() -> None:
    def throughput(wrapper: Command, mib: int) -> float:
        """In MiB a second."""
        return mib / time_command(piped(wrapper, mib))

    with berth() as (master, agent):
        run = master.command("run", "--")
        turns = [(throughput(run, 1024), throughput([], 1024)) for _ in range(5)]
        own, plain = (median(rates) for rates in zip(*turns))
        figure("berth run, 1 GiB", own, "MiB a second")
        figure("a plain pipe, 1 GiB", plain, "MiB a second")
        at_least("berth / pipe", own / plain, 0.25)
    for mib in [128, 1024]:
        with berth() as (master, agent):
            throughput(["time", "-f%M", "-opeak", *master.command("run", "--")], mib)
            peak = int(Path("peak").read_text()) / 1024
            peak += mebibytes(master.pid, "VmHWM") + mebibytes(agent, "VmHWM")
            figure(f"peaks of client, master and agent together, {mib} MiB", peak, "MiB")
