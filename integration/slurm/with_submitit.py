"""Uses submitit as its manual does, and prints each job's result."""

import os
import signal

import submitit


def place():
    job = submitit.JobEnvironment()
    return job.global_rank, job.hostnames[job.node], os.environ["CUDA_VISIBLE_DEVICES"]


class Training:
    is_resumed = False

    def __call__(self):
        if not self.is_resumed:
            signal.pause()
        return "resumed", os.environ["SLURM_RESTART_COUNT"]

    def checkpoint(self):
        self.is_resumed = True
        return submitit.helpers.DelayedSubmission(self)


def executor(**parameters):
    made = submitit.AutoExecutor(folder="logs/%j", cluster="slurm")
    made.update_parameters(**parameters)
    return made


training = executor(timeout_min=1, slurm_signal_delay_s=50).submit(Training())
array = executor(slurm_array_parallelism=2).map_array(pow, [2, 3, 4], [2, 2, 2])
ranks = executor(nodes=2, tasks_per_node=2, gpus_per_node=2, mem_gb=1).submit(place)
print([job.result() for job in array], array[2].job_id)
print(ranks.results())
print(training.result())
