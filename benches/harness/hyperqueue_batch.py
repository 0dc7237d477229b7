"""Prints the median seconds that HyperQueue takes for 1,000 tasks of `true`, eight at a time.

It runs in the virtual environment that has HyperQueue's package.
"""

import time
from pathlib import Path
from statistics import median

from hyperqueue import Job  # type: ignore[import-not-found]
from hyperqueue.cluster import LocalCluster, WorkerConfig  # type: ignore[import-not-found]


def main() -> None:
    times = []
    with LocalCluster(worker_config=WorkerConfig(cores=8)) as cluster:
        client = cluster.client()
        for _ in range(9):
            job = Job()
            tasks = [job.program(["/usr/bin/true"]) for _ in range(1000)]
            # The client looks for the job's end only once a second, so a last task marks it.
            job.program(["touch", "end"], deps=tasks)
            began = time.time()
            client.wait_for_jobs([client.submit(job)])
            times.append(Path("end").stat().st_mtime - began)
    print(median(times))


if __name__ == "__main__":
    main()
