//! The patterns of `--output`, `--error` and `--input`, and the files that they name.

use std::{fs::File, io, path::Path};

use serde::{Deserialize, Serialize};

/// What Slurm writes for `%a` in a job that is no array.
const NO_ARRAY_INDEX: u32 = 4_294_967_294;
const MAX_WIDTH: usize = 10;

/// Whose files they are.
pub struct Writer<'a> {
    pub job: u64,
    /// The array's id, and the job's index in it.
    pub element: Option<(u64, u32)>,
    pub name: &'a str,
    pub user: &'a str,
    /// `None` for the batch script.
    pub step: Option<u64>,
    pub node: &'a str,
    pub node_index: usize,
    pub rank: usize,
}

/// A stream that has no file is left as it is. Without `error`, both outputs go to `output`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Files {
    pub input: Option<String>,
    pub output: Option<String>,
    pub error: Option<String>,
    pub appends: bool,
}

impl Files {
    pub fn of(&self, writer: &Writer<'_>) -> Self {
        let path =
            |pattern: &Option<String>| pattern.as_deref().map(|pattern| expand(pattern, writer));
        let Self { input, output, error, appends } = self;
        Self { input: path(input), output: path(output), error: path(error), appends: *appends }
    }

    /// Makes them this process's standard streams. Relative paths start at `dir`.
    pub fn redirect(&self, dir: &Path) -> io::Result<()> {
        let open = |path: &String| -> io::Result<File> {
            // submitit makes a job's folder only once it has the id, and the job may run by then.
            dir.join(path).parent().map(fs_err::create_dir_all).transpose()?;
            if !self.appends {
                fs_err::File::create(dir.join(path))?;
            }
            Ok(fs_err::OpenOptions::new().create(true).append(true).open(dir.join(path))?.into())
        };
        let input =
            self.input.as_ref().map(|path| fs_err::File::open(dir.join(path))).transpose()?;
        let output = self.output.as_ref().map(open).transpose()?;
        let error = self.error.as_ref().map(open).transpose()?;
        input.map(rustix::stdio::dup2_stdin).transpose()?;
        output.as_ref().map(rustix::stdio::dup2_stdout).transpose()?;
        error.or(output).map(rustix::stdio::dup2_stderr).transpose()?;
        Ok(())
    }
}

fn expand(pattern: &str, writer: &Writer<'_>) -> String {
    if pattern.contains('\\') {
        return pattern.replace('\\', "");
    }
    let (array, index) = writer.element.unwrap_or((writer.job, NO_ARRAY_INDEX));
    let mut path = String::new();
    let mut rest = pattern;
    while let Some((text, after)) = rest.split_once('%') {
        path += text;
        let mut letters = after.trim_start_matches(|c: char| c.is_ascii_digit()).chars();
        let digits = &after[..after.len() - letters.as_str().len()];
        let width = digits.parse().unwrap_or(0).min(MAX_WIDTH);
        let value = match (letters.next(), writer.step) {
            (Some('A'), _) => format!("{array:0width$}"),
            (Some('j'), _) | (Some('J'), None) => format!("{:0width$}", writer.job),
            (Some('J'), Some(step)) => format!("{:0width$}.{step}", writer.job),
            (Some('s'), Some(step)) => format!("{step:0width$}"),
            (Some('s'), None) => "batch".to_owned(),
            (Some('t'), _) => format!("{:0width$}", writer.rank),
            (Some('n'), _) => format!("{:0width$}", writer.node_index),
            (Some('a'), _) => format!("{index:0width$}"),
            (Some('N'), _) => writer.node.to_owned(),
            (Some('u'), _) => writer.user.to_owned(),
            (Some('x'), _) => writer.name.to_owned(),
            (Some('%'), _) => "%".to_owned(),
            (other, _) => format!("%{digits}{}", String::from_iter(other)),
        };
        path += &value;
        rest = letters.as_str();
    }
    path + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_no_pattern_stays_as_it_is() {
        let writer = Writer {
            job: 7,
            element: None,
            name: "%j",
            user: "u",
            step: None,
            node: "n",
            node_index: 0,
            rank: 0,
        };
        let paths = ["%x.%99j", "%é%3", r"\%j"].map(|pattern| expand(pattern, &writer));
        assert_eq!(paths, ["%j.0000000007", "%é%3", "%j"]);
    }
}
