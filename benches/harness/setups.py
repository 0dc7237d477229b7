"""Sets up Berth and each rival for the same task: `true`, with one of 8 GPUs and 256 MiB."""

import json
import os
import shlex
import stat
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from processes import Command, daemon, output_of, succeeds, time_command, wait_until

BERTH = os.environ["BERTH"]
# Another build of Berth, to be measured in the same run.
BASELINE = os.environ.get("BASELINE")
HERE = Path(__file__).resolve().parent
GPUS = 8
GPU_MAJOR = 121
TRUE = "/usr/bin/true"


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=Path.cwd()))


def stand_in_driver() -> Path:
    """Builds the test suite's NVML and its device nodes, in the /run of `benches/isolated`."""
    folder = Path(tempfile.mkdtemp(dir="/run"))
    output_of([str(HERE / "../../integration/driver/build"), str(folder)])
    nodes = {f"nvidia{n}": (GPU_MAJOR, n) for n in range(GPUS)}
    nodes |= {"nvidiactl": (GPU_MAJOR, 255), "nvidia-uvm": (GPU_MAJOR + 1, 0)}
    (folder / "dev").mkdir()
    for name, number in nodes.items():
        os.mknod(folder / "dev" / name, stat.S_IFCHR | 0o666, os.makedev(*number))
    (folder / "gpus").write_text("".join(f"{n} GPU-{n}\n" for n in range(GPUS)))
    for n in range(GPUS):
        os.mkfifo(folder / f"{n}.xids")
        (folder / f"{n}.use").write_text("0 0\n")
    return folder


@dataclass
class Master:
    folder: Path
    pid: int
    program: str

    @property
    def socket(self) -> str:
        return str(self.folder / "master.sock")

    def command(self, verb: str, *words: str) -> Command:
        return [self.program, verb, "--master", self.socket, *words]

    def launch(self) -> Command:
        return self.command("run", "--gpus", "1", "--mem", "256M", "--", TRUE)

    def batch(self, tasks: int) -> Command:
        shape = ["--tasks", str(tasks), "--gpus", "1", "--mem", "256M"]
        submit = self.command("submit", *shape, "--", TRUE)
        wait = self.command("wait")
        return ["sh", "-ec", f"job=$({shlex.join(submit)}); {shlex.join(wait)} $job"]


@contextmanager
def berth_master(folder: Path, program: str = BERTH, *more: str) -> Iterator[Master]:
    flags = ["--state-dir", str(folder), "--socket", str(folder / "master.sock"), *more]
    with daemon([program, "master", *flags], folder / "master.log") as pid:
        master = Master(folder, pid, program)
        wait_until(lambda: succeeds(master.command("queues")))
        yield master


@contextmanager
def berth(program: str = BERTH, *agent_flags: str) -> Iterator[tuple[Master, int]]:
    """Starts a master and an agent. Yields the master, and the agent's pid."""
    folder = new_folder()
    driver = stand_in_driver()
    flags = ["--state-dir", str(folder), "--resources", "cpus:256", "--dev-root", f"{driver}/dev"]
    flags += ["--nvml-lib", f"{driver}/libnvidia-ml.so.1", *agent_flags]
    with (
        berth_master(folder, program) as master,
        daemon(master.command("agent", *flags), folder / "agent.log") as agent,
    ):
        time_command(master.launch())
        yield master, agent


@contextmanager
def baseline() -> Iterator[Master | None]:
    if BASELINE is None:
        yield None
    else:
        with berth(BASELINE) as (master, _):
            yield master


def floor(launches: int, workers: int) -> Command:
    """The command for floor.c, which makes only the system calls that any launch needs."""
    if not Path("floor").exists():
        output_of(["gcc", "-O2", "-Wall", "-Werror", "-static", "-o", "floor", f"{HERE}/floor.c"])
    return ["./floor", str(launches), str(workers)]


def runtime(name: str) -> Command:
    """The command for crun or runc, with state in memory and no network namespace or seccomp."""
    bundle = new_folder()
    (bundle / "rootfs").mkdir()
    libraries = [word for word in output_of(["ldd", TRUE]).split() if word.startswith("/")]
    output_of(["cp", "--parents", TRUE, *libraries, str(bundle / "rootfs")])
    output_of([name, "spec", "--bundle", str(bundle)])
    config = json.loads((bundle / "config.json").read_text())
    config["process"].update(terminal=False, args=[TRUE])
    linux = config["linux"]
    gpu = {"type": "c", "major": GPU_MAJOR, "minor": 0}
    linux["namespaces"] = [{"type": kind} for kind in ["pid", "ipc", "mount", "cgroup"]]
    del config["hostname"]
    linux["devices"] = [{"path": "/dev/nvidia0", **gpu}]
    linux["resources"]["devices"].append({"allow": True, "access": "rw", **gpu})
    linux["resources"]["memory"] = {"limit": 256 << 20}
    (bundle / "config.json").write_text(json.dumps(config))
    return [name, "--root", f"/run/{name}", "run", "--no-new-keyring", "-b", str(bundle), name]


@dataclass
class Slurm:
    slurmd: int
    shape = ("--gres=gpu:1", "--mem=256M")

    def launch(self) -> Command:
        return ["srun", *self.shape, TRUE]

    def batch_seconds(self, tasks: int) -> float:
        began = time.perf_counter()
        array = ["sbatch", f"--array=1-{tasks}", "--output=/dev/null", *self.shape, "--wrap", TRUE]
        output_of(array)
        # `sbatch --wait` would poll only every few seconds.
        wait_until(lambda: not output_of(["squeue", "--noheader"]), pause=0.25)
        took = time.perf_counter() - began
        ends = ["squeue", "--noheader", "--array", "--states=all", "--name=wrap", "--format=%T"]
        states = Counter(output_of(ends).split())
        if states != {"COMPLETED": tasks}:
            raise RuntimeError(f"Slurm's tasks ended as {dict(states)}")
        return took


@contextmanager
def slurm(settings: str = "slurm.conf", nodes: tuple[str, ...] = ("localhost",)) -> Iterator[Slurm]:
    folder = new_folder()
    driver = stand_in_driver()
    text = (HERE / "slurm-common.conf").read_text() + (HERE / settings).read_text()
    (folder / "slurm.conf").write_text(text.replace("@", str(folder)))
    (folder / "gres.conf").write_text(f"Name=gpu File={driver}/dev/nvidia[0-{GPUS - 1}]\n")
    limits = "CgroupPlugin=cgroup/v1\nConstrainDevices=yes\nConstrainRAMSpace=yes\n"
    (folder / "cgroup.conf").write_text(limits)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    with daemon(["slurmctld", "-D"], folder / "log"), ExitStack() as stack:
        commands = [["slurmd", "-D", "-N", node] for node in nodes]
        pids = [stack.enter_context(daemon(command, folder / "log")) for command in commands]
        wait_until(lambda: succeeds(["srun", "--immediate", f"--nodes={len(nodes)}", TRUE]))
        yield Slurm(pids[0])
