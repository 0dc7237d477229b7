//! The environment of a job and of its ranks.

use std::{collections::BTreeMap, env, fmt::Display};

use crate::{
    cli::flags::job::is_default,
    model::{DEFAULTS_VARIABLE, OsText, Rendezvous},
};

/// All of this folder's variables begin with it.
pub const PREFIX: &str = "BERTH_SLURM_";
/// What `--export` leaves, in place of the login shell that Slurm would run.
const ALWAYS_EXPORTED: [&str; 6] = ["HOME", "USER", "LOGNAME", "SHELL", "PATH", "BERTH_MASTER"];

/// Berth sets these for a gang, and Slurm does not. They would change what `torchrun` does.
pub fn of_gangs() -> impl Iterator<Item = &'static str> {
    Rendezvous::VARIABLES.into_iter().chain(["PET_NPROC_PER_NODE"])
}

#[derive(Default)]
pub struct Variables(pub BTreeMap<String, String>);

impl Variables {
    /// `names` may have several, as Slurm has an old and a new name for some.
    pub fn set(&mut self, names: &str, value: impl Display) {
        self.0.extend(names.split(' ').map(|name| (name.to_owned(), value.to_string())));
    }

    pub fn set_some(&mut self, names: &str, value: Option<impl Display>) {
        value.into_iter().for_each(|value| self.set(names, value));
    }

    pub fn entries(&self) -> impl Iterator<Item = OsText> {
        self.0.iter().map(|(name, value)| format!("{name}={value}").as_str().into())
    }
}

/// Such as `4(x2),1`.
pub fn counts(counts: impl Iterator<Item = u32>) -> String {
    let run = |run: &[u32]| match run.len() {
        1 => run[0].to_string(),
        length => format!("{}(x{length})", run[0]),
    };
    counts.collect::<Vec<_>>().chunk_by(u32::eq).map(run).collect::<Vec<_>>().join(",")
}

pub fn list(values: impl IntoIterator<Item = impl Display>) -> String {
    values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(",")
}

pub fn name_of(entry: &OsText) -> &[u8] {
    entry.0.split(|&byte| byte == b'=').next().unwrap_or_default()
}

/// Applies `--export`: `ALL`, `NONE`, or names and `NAME=value`, which may follow `ALL`.
pub fn export(environment: &mut Vec<OsText>, option: &str) {
    let words: Vec<&str> = option.split(',').collect();
    if !words.iter().any(|word| word.eq_ignore_ascii_case("ALL")) {
        environment.retain(|entry| {
            let is_named = |name: &&str| name.as_bytes() == name_of(entry);
            entry.0.starts_with(b"SLURM") || words.iter().chain(&ALWAYS_EXPORTED).any(is_named)
        });
    }
    environment.extend(words.into_iter().filter(|word| word.contains('=')).map(OsText::from));
}

/// Whether it describes the task that this process runs in, and so is not for another host.
pub fn is_of_task(name: &str) -> bool {
    let values = env::var_os(name).zip(env::var_os(DEFAULTS_VARIABLE));
    values.is_some_and(|(value, defaults)| is_default(name, &value, &defaults))
        || (name.starts_with("BERTH_") && !name.starts_with(PREFIX))
        || ["CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"].contains(&name)
}
