"""Says where the time goes, from `perf record` of the whole machine."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median

from one_host import piped
from processes import Command, descendants, output_of, time_command
from report import figure
from setups import GPUS, berth, floor, runtime

# The steps of a launch: what happens, and the process name and the perf event that end the step.
# An empty name matches any process.
STEPS = [
    ("the client starts", "berth", "syscalls:sys_enter_connect"),
    ("submit, place and commit", "", "syscalls:sys_exit_fdatasync"),
    ("the agent chooses, claims and orders a fork", "berth-spawner", "sched:sched_process_fork"),
    ("the executor makes cgroups and namespaces", "berth-executor", "sched:sched_process_fork"),
    ("init mounts, and drops its privileges", "true", "sched:sched_process_exec"),
    ("the command runs", "true", "sched:sched_process_exit"),
    ("init exits", "init", "sched:sched_process_exit"),
    ("teardown, report and commit", "berth", "syscalls:sys_enter_exit_group"),
]
SAMPLES_PER_MS = 4
CLIENT_THREADS = {"berth": "client", "tokio-rt-worker": "client"}


def record(command: Command, flags: list[str], fields: str) -> Iterator[list[str]]:
    time_command(["perf", "record", "--all-cpus", "--no-buildid", *flags, "--", *command])
    lines = output_of(["perf", "script", "--fields", f"comm,{fields}"]).splitlines()
    return (line.strip().rsplit(maxsplit=fields.count(",") + 1) for line in lines)


def repeated(command: Command, times: int, pause: str = "") -> Command:
    return ["sh", "-ec", f"for _ in $(seq {times}); do {shlex.join(command)}; {pause} done"]


def timeline(launch: Command) -> None:
    events = [f"--event={event}" for event in {event for _, _, event in STEPS}]
    took: dict[str, list[float]] = defaultdict(list)
    remaining = STEPS[:0]
    step_began = 0.0
    for name, time, event in record(repeated(launch, 100, "sleep 0.1;"), events, "time,event"):
        now = float(time.rstrip(":")) * 1000
        if (name, event) == ("berth", "sched:sched_process_exec:"):
            remaining = STEPS
            step_began = now
        elif remaining and remaining[0][1] in [name, ""] and event == f"{remaining[0][2]}:":
            took[remaining[0][0]].append(now - step_began)
            remaining = remaining[1:]
            step_began = now
    for step, _, _ in STEPS:
        figure(f"{step} ({len(took[step])} seen)", median(took[step]), "ms")


def cpu_time(what: str, command: Command, units: int, roles: dict[int, str]) -> None:
    """Prints the CPU time for each of `units`, by process. Those under 1% are left out."""
    flags = ["--event=cpu-clock", f"--freq={SAMPLES_PER_MS * 1000}"]
    spent: Counter[str] = Counter()
    in_kernel = 0
    for name, pid, address in record(command, flags, "pid,ip"):
        if name not in ["swapper", "perf"]:
            # Kernel threads, like all else outside this PID namespace, have no pid here.
            role = roles.get(int(pid), CLIENT_THREADS.get(name, name))
            spent[role if int(pid) > 0 else "kernel threads and the rest"] += 1
            in_kernel += int(address, 16) >> 63
    total = spent.total()
    figure(
        what, total / SAMPLES_PER_MS / units, f"ms of CPU, {in_kernel / total:.0%} in the kernel"
    )
    for name, samples in spent.most_common():
        if samples * 100 >= total:
            figure(f"  {name}", samples / SAMPLES_PER_MS / units, "ms")


def profile() -> None:
    with berth() as (master, agent):
        timeline(master.launch())
        roles = {pid: "NVML child" for pid, name in descendants(agent) if name == "exe"}
        roles |= {master.pid: "master", agent: "agent"}
        cpu_time("berth run", repeated(master.launch(), 300), 300, roles)
        cpu_time("crun run", repeated(runtime("crun"), 300), 300, {})
        cpu_time("a task of a batch", master.batch(1000), 1000, roles)
        cpu_time("a task of the floor", floor(1000, GPUS), 1000, {})
        cpu_time("1 GiB through berth run", piped(master.command("run", "--"), 1024), 1, roles)
        cpu_time("1 GiB through a pipe", piped([], 1024), 1, {})
