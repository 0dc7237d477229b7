"""Starts processes, and measures their time and memory."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

Command = list[str]


def time_command(command: Command) -> float:
    """Runs the command with no input or output, and returns the seconds that it took."""
    quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in range(3)]
    environment = dict(os.environ)
    began = time.perf_counter()
    _, status = os.waitpid(os.posix_spawnp(command[0], command, environment, file_actions=quiet), 0)
    took = time.perf_counter() - began
    if status != 0:
        raise RuntimeError(f"{command} failed with status {status}")
    return took


def output_of(command: Command) -> str:
    return subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True).strip()


def succeeds(command: Command) -> bool:
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def wait_until(condition: Callable[[], bool], pause: float = 0.01) -> None:
    deadline = time.monotonic() + 1200
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("waited for 20 minutes")
        time.sleep(pause)


@contextmanager
def daemon(command: Command, log: Path) -> Iterator[int]:
    with log.open("a") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        yield process.pid
    finally:
        process.terminate()
        process.wait()


def mebibytes(pid: int, field: str) -> float:
    """A field of the process's status, such as VmRSS, or of its memory map, such as Pss."""
    lines = Path(f"/proc/{pid}/status").read_text() + Path(f"/proc/{pid}/smaps_rollup").read_text()
    line = next(line for line in lines.splitlines() if line.startswith(f"{field}:"))
    return int(line.split()[1]) / 1024


def descendants(pid: int) -> Iterator[tuple[int, str]]:
    """The pid and the name of each descendant."""
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, listing.read_text().split()):
            yield child, Path(f"/proc/{child}/comm").read_text().strip()
            yield from descendants(child)
