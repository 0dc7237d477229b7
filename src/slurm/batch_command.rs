//! The command of a job from `sbatch`. It names the script and the job's files, so that `scontrol`
//! can show them to those who may see a command.

use std::{env, ffi::OsString};

use anyhow::Result;

use super::{
    file_pattern::Files,
    getopt::{self, Options},
};

const SUBCOMMAND: [&str; 2] = ["slurm", "batch"];

#[derive(Default)]
pub struct BatchCommand {
    /// For `%x`. A later change of the job's name leaves its files where they are.
    pub name: String,
    /// Where the script was copied from.
    pub script: Option<String>,
    pub files: Files,
    pub arguments: Vec<String>,
}

impl BatchCommand {
    pub fn words(&self) -> Result<Vec<OsString>> {
        let Files { input, output, error, appends } = &self.files;
        let paths =
            [("script", &self.script), ("input", input), ("output", output), ("error", error)];
        let paths = paths.map(|(name, path)| Some(format!("--{name}={}", path.as_ref()?)));
        let options = paths.into_iter().flatten().chain(appends.then(|| "--append".to_owned()));
        let options = [format!("--name={}", self.name)].into_iter().chain(options);
        let rest = options.chain(["--".to_owned()]).chain(self.arguments.iter().cloned());
        let program = [env::current_exe()?.into()].into_iter().chain(SUBCOMMAND.map(Into::into));
        Ok(program.chain(rest.map(Into::into)).collect())
    }

    /// `words` are those after the subcommand.
    pub fn parse(words: &[String]) -> Result<Self> {
        let specs: Vec<_> = getopt::specs("name= script= input= output= error= append").collect();
        let (found, arguments) = getopt::leading(&specs, words)?;
        let options = Options(found);
        let [script, input, output, error] = ["script", "input", "output", "error"]
            .map(|name| options.last(name).map(str::to_owned));
        let files = Files { input, output, error, appends: options.has("append") };
        let name = options.last("name").unwrap_or_default().to_owned();
        Ok(Self { name, script, files, arguments: arguments.to_vec() })
    }

    /// `None` for the command of any other job.
    pub fn of(command: &[String]) -> Option<Self> {
        let words = command.get(3..).filter(|_| command[1..3] == SUBCOMMAND)?;
        Self::parse(words).ok()
    }
}
