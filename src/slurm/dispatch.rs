//! Chooses a command by the name that the program was called by, or by the word after `berth slurm`.

use std::{env, ffi::OsString, io, path::Path, process::ExitCode};

use anyhow::{Result, anyhow, bail};

use super::{
    commands::{
        batch, rank, sacct, sacctmgr, salloc, sbatch, scancel, scontrol, sinfo, squeue, srun,
        sshare,
    },
    getopt::BadOption,
    values::SLURM_VERSION,
};
use crate::cli::{
    exit::BROKEN_PIPE,
    output::print::{print_line, say},
    runtime::block_on,
};

const COMMANDS: [&str; 10] = [
    "sbatch", "srun", "salloc", "squeue", "sacct", "sinfo", "scancel", "scontrol", "sacctmgr",
    "sshare",
];
const USAGE: &str =
    "Usage: berth slurm sbatch|srun|salloc|squeue|sacct|sinfo|scancel|scontrol|sacctmgr|sshare [ARGUMENT...]
       berth slurm link DIR    make a link in DIR for each of those commands

The manual's page \"Coming from Slurm\" says what each of them takes.";
/// Slurm's exit code for an option that it cannot read.
const BAD_OPTION: u8 = 255;

/// `None` if this process is not one of Slurm's commands.
pub fn main() -> Option<ExitCode> {
    let mut words = env::args_os();
    let program = words.next()?;
    let called_as = Path::new(&program).file_name()?;
    let name = match COMMANDS.iter().find(|name| called_as == **name) {
        Some(name) => (*name).to_owned(),
        None if words.next()? == "slurm" => words.next().unwrap_or_default().display().to_string(),
        None => return None,
    };
    Some(ExitCode::from(match run(&name, words.collect()) {
        Ok(code) => code,
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => BROKEN_PIPE,
        Err(error) => {
            let name = if COMMANDS.contains(&&*name) { &name } else { "berth" };
            say(format_args!("{name}: error: {error:#}"));
            if error.is::<BadOption>() { BAD_OPTION } else { 1 }
        }
    }))
}

fn is_broken_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

fn run(name: &str, words: Vec<OsString>) -> Result<u8> {
    let text = |word: OsString| {
        word.into_string().map_err(|word| anyhow!("`{}` is not UTF-8", word.display()))
    };
    let words: Vec<String> = words.into_iter().map(text).collect::<Result<_>>()?;
    let first = words.first().map_or("", String::as_str);
    let is_public = COMMANDS.contains(&name);
    match name {
        "--help" | "-h" => print_line(USAGE)?,
        _ if is_public && ["--help", "--usage"].contains(&first) => print_line(USAGE)?,
        _ if is_public && ["--version", "-V"].contains(&first) => {
            print_line(format_args!("slurm {SLURM_VERSION} (Berth {})", env!("CARGO_PKG_VERSION")))?
        }
        "sbatch" => return block_on(sbatch::run(&words)),
        "srun" => return block_on(srun::run(&words)),
        "squeue" => return block_on(squeue::run(&words)),
        "scancel" => return block_on(scancel::run(&words)),
        "scontrol" => return block_on(scontrol::run(&words)),
        "salloc" => return block_on(salloc::run(&words)),
        "sacct" => return block_on(sacct::run(&words)),
        "sinfo" => return block_on(sinfo::run(&words)),
        "sacctmgr" => return sacctmgr::sacctmgr(&words),
        "sshare" => return block_on(sshare::run(&words)),
        "batch" => return batch::run(&words),
        "rank" => return rank::run(&words),
        "link" if words.len() == 1 => link(Path::new(first))?,
        _ => bail!("Berth has no such command of Slurm's\n{USAGE}"),
    }
    Ok(0)
}

/// Replaces nothing, since a file of that name may be Slurm's own program.
fn link(dir: &Path) -> Result<()> {
    let berth = env::current_exe()?;
    let links = COMMANDS.iter().map(|name| dir.join(name));
    let missing: Vec<_> =
        links.filter(|link| link.read_link().ok().as_ref() != Some(&berth)).collect();
    if let Some(taken) = missing.iter().find(|link| link.symlink_metadata().is_ok()) {
        bail!("{} exists already\n  help: remove it, or choose another folder", taken.display());
    }
    fs_err::create_dir_all(dir)?;
    Ok(missing.iter().try_for_each(|link| fs_err::os::unix::fs::symlink(&berth, link))?)
}
