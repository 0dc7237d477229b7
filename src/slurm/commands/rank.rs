//! `berth slurm rank`: how each rank of `srun` begins. It takes on the directory, variables and
//! files that `srun` asks for, and then becomes the command.

use std::{env, os::unix::process::CommandExt, path::PathBuf, process::Command};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{
    cli::output::print::say,
    slurm::{
        allocation::{RANK_VARIABLE, from_variable},
        file_pattern::Files,
        variables::{is_of_task, of_gangs},
    },
};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Launch {
    pub dir: PathBuf,
    pub files: Files,
    /// For `CUDA_VISIBLE_DEVICES`. It can still open the task's other GPUs, as NVLink needs.
    pub gpus: Option<String>,
    /// The variables that `srun` has. The task may have others, which the script has unset.
    pub kept: Vec<String>,
}

pub fn run(words: &[String]) -> Result<u8> {
    let Launch { dir, files, gpus, kept } = from_variable(RANK_VARIABLE)?;
    let (program, arguments) = words.split_first().context("there is no command")?;
    env::set_current_dir(&dir).with_context(|| format!("cannot enter {}", dir.display()))?;
    files.redirect(&dir)?;
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy().into_owned();
        let is_given = text.starts_with("SLURM") || kept.contains(&text);
        let is_own = is_of_task(&text) && of_gangs().all(|name| name != text);
        if text == RANK_VARIABLE || !(is_given || is_own) {
            command.env_remove(name);
        }
    }
    command.envs(gpus.map(|gpus| ("CUDA_VISIBLE_DEVICES", gpus)));
    let error =
        command.env("SLURM_TASK_PID", std::process::id().to_string()).args(arguments).exec();
    say(format_args!("srun: error: execve(): {program}: {error}"));
    // Slurm exits with the number of the error.
    Ok(error.raw_os_error().and_then(|number| number.try_into().ok()).unwrap_or(1))
}
