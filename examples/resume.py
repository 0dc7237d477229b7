"""Trains across time limits and preemptions, to the same result as an unbroken run.

berth submit --time 4h --warn USR1@5m --resume 20 -- torchrun examples/resume.py STEPS CHECKPOINT
"""

import hashlib
import signal
import sys
import threading
from pathlib import Path

import torch  # type: ignore[import-not-found]
import torch.distributed as dist  # type: ignore[import-not-found]

warned = threading.Event()
for number in [signal.SIGUSR1, signal.SIGTERM]:
    signal.signal(number, lambda *_: warned.set())

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters())
checkpoint = Path(sys.argv[2])
first_step = 0
if checkpoint.exists():
    first_step, weights, moments = torch.load(checkpoint)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
print(f"rank {dist.get_rank()} begins at step {first_step}")

for step in range(first_step, int(sys.argv[1])):
    # The data depends on the step and the rank alone, so it needs no state of its own.
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
    inputs = torch.randn(64, 32)
    optimizer.zero_grad()
    (model(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()

    # The ranks get the warning at different moments, and must all stop at the same step.
    must_stop = torch.tensor(int(warned.is_set()))
    dist.all_reduce(must_stop)
    if must_stop:
        if dist.get_rank() == 0:
            partial = checkpoint.with_suffix(".partial")
            torch.save([step + 1, model.state_dict(), optimizer.state_dict()], partial)
            partial.rename(checkpoint)
        dist.barrier()
        # With 0, Berth would take the work for done.
        sys.exit(1)

values = [parameter.tolist() for parameter in model.parameters()]
print("weights", hashlib.sha256(repr(values).encode()).hexdigest())
dist.destroy_process_group()
