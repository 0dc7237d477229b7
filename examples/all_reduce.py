"""Sums a number from each process of a gang, on CPUs.

berth run --tasks 2 --gang hard -- torchrun examples/all_reduce.py
"""

import torch  # type: ignore[import-not-found]
from torch import distributed


def main() -> None:
    distributed.init_process_group("gloo")
    rank: int = distributed.get_rank()
    number = torch.tensor([rank + 1])
    distributed.all_reduce(number)
    print(f"rank {rank} of {distributed.get_world_size()} has the sum {number.item()}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
