//! One file for each command. `batch` and `rank` are what `sbatch` and `srun` run on the hosts.

pub mod batch;
pub mod rank;
pub mod sacct;
pub mod sacctmgr;
pub mod salloc;
pub mod sbatch;
pub mod scancel;
pub mod scontrol;
pub mod sinfo;
pub mod squeue;
pub mod srun;
pub mod sshare;
