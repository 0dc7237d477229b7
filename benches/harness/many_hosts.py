"""Benchmarks of a real master, with the simulated agents of benches/fleet."""

import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from one_host import time_interleaved
from processes import daemon, mebibytes, output_of, time_command, wait_until
from report import at_least, at_most, figure
from setups import BASELINE, BERTH, Master, berth_master, new_folder

AGENT_COUNTS = [500, 5000]


@contextmanager
def agents(master: Master, count: int) -> Iterator[None]:
    log = master.folder / "fleet.log"
    with daemon([os.environ["FLEET"], "agents", master.socket, str(count)], log):
        wait_until(lambda: registration_rounds(master) == 1)
        yield


def registration_rounds(master: Master) -> int:
    """How many times the whole fleet has registered, which is once for each start of a master."""
    return (master.folder / "fleet.log").read_text().count("all registered")


def run_jobs(master: Master, jobs: int, tasks_each: int) -> float:
    """Returns the seconds until all jobs end. Each task takes one GPU, and ends at once."""
    return time_command([os.environ["FLEET"], "jobs", master.socket, str(jobs), str(tasks_each)])


def fleet() -> None:
    def seconds_on(count: int, program: str = BERTH) -> float:
        with berth_master(new_folder(), program) as master, agents(master, count):
            return run_jobs(master, count // 5, 100)

    turns = [[seconds_on(count) for count in AGENT_COUNTS] for _ in range(3)]
    small, large = (median(times) for times in zip(*turns))
    for count, took in zip(AGENT_COUNTS, [small, large]):
        figure(f"{count * 20:,} tasks on {count:,} agents", took, "s")
        figure("placements", count * 20 / took, "a second")
    at_most("5,000 agents / 500", large / small, 12)
    if BASELINE:
        turns = [
            [seconds_on(AGENT_COUNTS[1], path) for path in [BERTH, BASELINE]] for _ in range(3)
        ]
        own, base = (median(times) for times in zip(*turns))
        at_least("placements a second on 5,000 agents, berth / baseline", base / own, 0.7)
    with berth_master(new_folder()) as master, agents(master, AGENT_COUNTS[1]):
        time_recovery(master, AGENT_COUNTS[1])


def time_recovery(master: Master, count: int) -> None:
    """Times a restart of the master, with 8 tasks running and 12 waiting for each agent."""
    endless = master.command("submit", "--gpus", "1", "--tasks", "10000", "--", "sleep")
    for _ in range(count * 20 // 10_000):
        time_command(endless)

    def is_full() -> bool:
        queues = json.loads(output_of(master.command("queues", "--json")))
        return bool(queues[0]["used"]["gpus"] == count * 8)

    wait_until(is_full, pause=0.2)
    wait_until(lambda: "all running" in (master.folder / "fleet.log").read_text())
    figure(
        "peak memory, with 40,000 running and 60,000 waiting", mebibytes(master.pid, "VmHWM"), "MiB"
    )
    os.kill(master.pid, signal.SIGKILL)
    os.waitid(os.P_PID, master.pid, os.WEXITED | os.WNOWAIT)
    began = time.perf_counter()
    with berth_master(master.folder):
        figure("from SIGKILL until a new master answers", time.perf_counter() - began, "s")
        wait_until(lambda: registration_rounds(master) == 2)
        figure("until every agent has registered again", time.perf_counter() - began, "s")
        if not is_full():
            raise RuntimeError("the new master has lost running tasks")


def estimates() -> None:
    """Places 100,000 tasks while at least as many wait, and a client asks for estimates or not."""
    jobs = 50_000
    with berth_master(backlog := new_folder()) as master:
        time_command([os.environ["FLEET"], "queue", master.socket, str(jobs), "4"])
        held = output_of(master.command("submit", "--hold", "--", "true")).strip()

    def seconds_showing(job: str) -> float:
        shutil.copytree(backlog / "master", (folder := new_folder()) / "master")
        with berth_master(folder) as master, agents(master, AGENT_COUNTS[0]):
            began = time.perf_counter()
            with subprocess.Popen(master.command("wait", str(jobs // 2))) as half_way:
                while half_way.poll() is None:
                    waiting = json.loads(output_of(master.command("show", "--json", job)))[
                        "waiting"
                    ]
                    if ("no_estimate" in waiting) == (job == held):
                        raise RuntimeError(
                            f"job {job} is not the case that it should be: {waiting}"
                        )
                    time.sleep(0.1)
            took = time.perf_counter() - began
        shutil.rmtree(folder)
        return took

    # To show a held job takes no estimate, and to show the last in line takes the longest one.
    turns = [[seconds_showing(job) for job in [held, str(jobs)]] for _ in range(7)]
    without, asked = (median(times) for times in zip(*turns))
    figure("100,000 tasks, with no estimates", without, "s")
    figure("with an estimate asked for ten times a second", asked, "s")
    at_most("with / without", asked / without, 1.1)


def backlog() -> None:
    """100,000 jobs of one task wait for agents."""
    for name, program in {"berth": BERTH, "baseline": BASELINE}.items():
        if program is None:
            continue
        with berth_master(new_folder(), program) as master:
            time_command([os.environ["FLEET"], "queue", master.socket, "100000", "1"])
            first_screen = ["sh", "-c", '"$@" | head -n 50', "sh", *master.command("ps")]
            commands = {"the first screen of ps": first_screen, "usage": master.command("usage")}
            for what, times in time_interleaved(commands, turns=3, runs=1, pause=0).items():
                figure(f"{name}, {what}", median(times), "ms")
            figure(f"{name}, the master's peak memory", mebibytes(master.pid, "VmHWM"), "MiB")


def history() -> None:
    with berth_master(new_folder()) as empty, berth_master(new_folder()) as full:
        for master, jobs in [(empty, 1), (full, 100_000)]:
            with agents(master, 100):
                run_jobs(master, jobs, 10)
        stored = (full.folder / "master/berth.db").stat().st_size
        figure("the store of 1,000,000 ended tasks in 100,000 jobs", stored / 2**20, "MiB")
        # `submit` comes last, since its jobs stay to be listed.
        for words in [["ps"], ["show", "1"], ["submit", "--", "true"]]:
            commands = {"empty": empty.command(*words), "full": full.command(*words)}
            times = time_interleaved(commands, turns=200, runs=1, pause=0)
            ms = [figure(f"{words[0]}, {name} store", median(times[name]), "ms") for name in times]
            at_most("full / empty", ms[1] / ms[0], 2)
