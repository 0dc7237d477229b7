#!/usr/bin/env python3
"""The smallest master: it has a Berth agent run one command, and prints the updates.

    pip install grpcio grpcio-tools
    python3 examples/master.py --socket /tmp/master.sock --gpus 1 -- nvidia-smi -L &
    berth agent --master /tmp/master.sock --state-dir /tmp/berth

Run both as root. With no GPU, give the agent `--simulate-gpus 1` and run `true`. The command's
output stays in /tmp/berth/agent/ended. This uses nothing of Berth but proto/berth/v1/agent.proto.
"""

import argparse
import os
import queue
import sys
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

sys.path.append(str(Path(__file__).resolve().parent.parent / "proto"))
common: Any = grpc.protos("berth/v1/common.proto")
agent: Any = grpc.protos("berth/v1/agent.proto")
services: Any = grpc.services("berth/v1/agent.proto")


class Master(services.AgentServiceServicer):  # type: ignore[misc]
    def __init__(self, command: list[str], gpus: int) -> None:
        self.term = {"cluster_id": str(uuid.uuid4()), "epoch": 1}
        # The agent starts an attempt id once, so it is safe to send in every session.
        self.attempt_id = str(uuid.uuid4())
        self.spec = common.TaskSpec(
            command=[os.fsencode(word) for word in command],
            environment=[b"PATH=" + os.environb[b"PATH"]],
            workdir=os.getcwdb(),
            resources={"gpus": gpus * 1000},
        )
        self.seen: set[str] = set()
        self.last_state: queue.Queue[int] = queue.Queue()

    def Session(self, messages: Iterator[Any], _context: Any) -> Iterator[Any]:
        for message in messages:
            if message.HasField("register"):
                register = message.register
                print(f"{register.name} registered with {len(register.gpus)} GPUs")
                yield agent.MasterMessage(registered=agent.Registered(**self.term))
                yield agent.MasterMessage(launch=self.launch(register.boot_id))
            elif message.HasField("update"):
                update = message.update
                is_ours = update.attempt_id == self.attempt_id
                if is_ours and update.uuid not in self.seen:
                    self.seen.add(update.uuid)
                    state = common.TaskState.Name(update.state)
                    print(" ".join([state, *update.gpus, update.message]).strip())
                receipt = common.Acknowledge(attempt_id=update.attempt_id, uuid=update.uuid)
                yield agent.MasterMessage(acknowledge=receipt)
                if is_ours and update.ended:
                    self.last_state.put(update.state)
                    return

    def launch(self, boot_id: str) -> Any:
        user = common.User(uid=os.getuid(), gid=os.getgid())
        return agent.Launch(
            attempt_id=self.attempt_id, boot_id=boot_id, user=user, spec=self.spec, **self.term
        )


def main() -> int:
    parser = argparse.ArgumentParser(description="Have a Berth agent run one command.")
    parser.add_argument("--socket", required=True, type=Path)
    parser.add_argument("--gpus", default=0, type=int)
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()

    master = Master(args.command, args.gpus)
    server = grpc.server(ThreadPoolExecutor(max_workers=4))
    services.add_AgentServiceServicer_to_server(master, server)
    # This master checks nobody's credentials, so only its own user may connect.
    os.umask(0o077)
    server.add_insecure_port(f"unix:{args.socket.absolute()}")
    server.start()
    last_state = master.last_state.get()
    server.stop(grace=1).wait()
    return 0 if last_state == common.TASK_FINISHED else 1


if __name__ == "__main__":
    sys.exit(main())
