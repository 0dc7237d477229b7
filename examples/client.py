#!/usr/bin/env python3
"""A small client: it submits a command, waits for its end, and prints its output.

    pip install grpcio grpcio-tools
    python3 examples/client.py --gpus 1 -- nvidia-smi -L

This uses nothing of Berth but the files in proto/berth/v1.
"""

import argparse
import os
import sys
import uuid
from pathlib import Path
from typing import Any

import grpc

sys.path.append(str(Path(__file__).resolve().parent.parent / "proto"))
common: Any = grpc.protos("berth/v1/common.proto")
client: Any = grpc.protos("berth/v1/client.proto")
services: Any = grpc.services("berth/v1/client.proto")


def connect(socket: Path) -> grpc.Channel:
    # By default grpcio sends the socket's escaped path as the host's name, which Berth refuses.
    options = [("grpc.default_authority", "localhost")]
    return grpc.insecure_channel(f"unix:{socket.absolute()}", options)


def submit(master: Any, command: list[str], gpus: int) -> int:
    task = common.TaskSpec(
        command=[os.fsencode(word) for word in command],
        environment=[name + b"=" + value for name, value in os.environb.items()],
        workdir=os.getcwdb(),
        # Amounts are in thousandths.
        resources={"gpus": gpus * 1000},
    )
    # With an id, a request whose answer was lost can be sent again, and makes no second job.
    request = client.SubmitJobRequest(name="example", task=task, request_id=str(uuid.uuid4()))
    return int(master.SubmitJob(request).job)


def wait(master: Any, job: int) -> str:
    """Returns the state in which the job has ended."""
    ends = (common.JOB_STATE_COMPLETED, common.JOB_STATE_FAILED, common.JOB_STATE_KILLED)
    events = master.WatchEvents(client.WatchEventsRequest(job=job, follow=True))
    end = next(event.job_state for event in events if event.job_state in ends)
    return str(common.JobState.Name(end)).removeprefix("JOB_STATE_")


def print_output(master: Any, job: int) -> None:
    request = client.ReadOutputRequest(task=common.TaskId(job=job, index=0))
    for piece in master.ReadOutput(request):
        stream = sys.stderr if piece.stream == common.OUTPUT_STREAM_STDERR else sys.stdout
        stream.buffer.write(piece.data)
        stream.buffer.flush()


def main() -> int:
    parser = argparse.ArgumentParser(description="Run one command as a Berth job.")
    parser.add_argument("--socket", default="/run/berth/master.sock", type=Path)
    parser.add_argument("--gpus", default=0, type=int)
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()

    with connect(args.socket) as channel:
        master = services.ClientServiceStub(channel)
        job = submit(master, args.command, args.gpus)
        state = wait(master, job)
        print_output(master, job)
    print(f"job {job} is {state}", file=sys.stderr)
    return 0 if state == "COMPLETED" else 1


if __name__ == "__main__":
    sys.exit(main())
