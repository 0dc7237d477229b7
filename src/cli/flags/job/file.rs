//! `-f job.yaml`. Its keys are the long flags, and each value is read by its flag's own parser.

use std::path::Path;

use anyhow::{Context, ensure};
use clap::{ArgAction, Args};

use super::flags::JobFlags;
use crate::{
    files::{
        text,
        yaml::{self, FileError, Node, Problem, Value},
    },
    model::OsText,
};

pub const COMMAND: &str = "command";
/// Its value names a file, or is the list of lines itself.
pub const EACH: &str = "each";
const STDIN: &str = "-";

/// Lays the file's keys over `earlier`.
pub fn read(path: &Path, earlier: JobFlags) -> Result<JobFlags, FileError> {
    let interpret = |root: &Node| interpret(root, earlier);
    match path == STDIN {
        true => yaml::read_from(std::io::stdin(), name(path), interpret),
        false => yaml::read(path, interpret),
    }
}

/// The lines of `--each`.
pub fn read_items(path: &Path) -> anyhow::Result<Vec<OsText>> {
    let read = match path == STDIN {
        true => text::read(std::io::stdin()),
        false => std::fs::File::open(path).and_then(text::read),
    };
    let shown = name(path).display();
    let text = read.with_context(|| format!("cannot read {shown}"))?;
    let items: Vec<OsText> = text::lines(&text).map(Into::into).collect();
    ensure!(!items.is_empty(), "{shown} has no line for --each that is not blank");
    Ok(items)
}

/// What messages call the file.
pub fn name(path: &Path) -> &Path {
    if path == STDIN { Path::new("standard input") } else { path }
}

fn interpret(root: &Node, mut job: JobFlags) -> Result<JobFlags, Problem> {
    let parser = JobFlags::augment_args(clap::Command::new("job").no_binary_name(true));
    let flags =
        parser.get_arguments().filter_map(clap::Arg::get_long).filter(|flag| *flag != "file");
    let keys: Vec<&str> = flags.chain([COMMAND]).collect();
    for (key, node) in root.fields(&keys)? {
        let flag = parser.get_arguments().find(|flag| flag.get_long() == Some(key));
        let words = match flag {
            None => command_words(node)?,
            Some(_) if key == EACH && matches!(*node.value, Value::List(_)) => {
                let items = node.items().iter().map(|item| item.text().map(Into::into));
                job.items = Some(items.collect::<Result<_, _>>()?);
                continue;
            }
            Some(flag) if flag.get_action().takes_values() => flag_words(key, flag, node)?,
            Some(_) => node.boolean()?.then(|| format!("--{key}")).into_iter().collect(),
        };
        // With a file named, the parser does not insist on a command.
        let words = ["--file=-".to_owned()].into_iter().chain(words);
        let parsed = parser.clone().try_get_matches_from(words);
        let applied = parsed.and_then(|matches| job.overlay(&matches));
        applied.map_err(|error| node.problem(first_paragraph(&error)))?;
    }
    Ok(job)
}

/// The parser's complaint on one line, without the usage that follows it.
fn first_paragraph(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines: Vec<&str> = text.lines().map(str::trim).take_while(|l| !l.is_empty()).collect();
    lines.join(" ").trim_start_matches("error: ").to_owned()
}

fn command_words(node: &Node) -> Result<Vec<String>, Problem> {
    let Value::List(items) = &*node.value else {
        return Err(
            node.problem("`command` is a list, such as [python, train.py]; no shell reads it")
        );
    };
    let words = items.iter().map(|item| item.text().map(str::to_owned));
    [Ok("--".to_owned())].into_iter().chain(words).collect()
}

/// A flag that may be repeated takes a list. `env` and `resources` may be maps too.
fn flag_words(key: &str, flag: &clap::Arg, node: &Node) -> Result<Vec<String>, Problem> {
    let pairs = |sign: char| -> Result<Vec<String>, Problem> {
        let pair =
            |(name, value): &(Node, Node)| Ok(format!("{}{sign}{}", name.text()?, value.text()?));
        node.entries()?.iter().map(pair).collect()
    };
    let values = match (key, &*node.value) {
        ("env", Value::Map(_)) => pairs('=')?,
        ("resources", Value::Map(_)) => vec![pairs(':')?.join(";")],
        _ if matches!(flag.get_action(), ArgAction::Append) => node
            .items()
            .iter()
            .map(|item| item.text().map(str::to_owned))
            .collect::<Result<_, _>>()?,
        _ => vec![node.text()?.to_owned()],
    };
    Ok(values.into_iter().map(|value| format!("--{key}={value}")).collect())
}
