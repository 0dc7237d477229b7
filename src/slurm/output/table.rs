//! The tables of `sacct`, `sacctmgr` and `sshare`, whose format is a list such as `JobID,State%20`.

use std::io;

use anyhow::{Context, Result};

use crate::{cli::output::print::print_line, model::printable, slurm::getopt::Options};

/// A name, and a width. A negative width aligns it to the left.
pub type Column = (&'static str, i16);

pub struct Table<'a> {
    pub columns: Vec<Column>,
    options: &'a Options,
}

impl<'a> Table<'a> {
    /// Of `options`, it heeds `noheader`, `parsable`, `parsable2` and `delimiter`.
    pub fn new(format: &str, fields: &[Column], options: &'a Options) -> Result<Self> {
        let names = format.split(',').map(str::trim).filter(|name| !name.is_empty());
        Ok(Self {
            columns: names.map(|name| column(name, fields)).collect::<Result<_>>()?,
            options,
        })
    }

    fn is_parsable(&self) -> bool {
        self.options.has("parsable") || self.options.has("parsable2")
    }

    pub fn print_header(&self) -> io::Result<()> {
        let size = |width: i16| usize::from(width.unsigned_abs());
        if self.options.has("noheader") {
            Ok(())
        } else if self.is_parsable() {
            self.print_row(str::to_owned)
        } else {
            print_line(self.line(|(name, width)| name.chars().take(size(width)).collect()))?;
            print_line(self.line(|(_, width)| "-".repeat(size(width))))
        }
    }

    /// `value_of` gets each column's name.
    pub fn print_row(&self, value_of: impl Fn(&str) -> String) -> io::Result<()> {
        print_line(self.line(|(name, _)| value_of(name)))
    }

    fn line(&self, value_of: impl Fn(Column) -> String) -> String {
        let cell = |&column: &Column| {
            let text = printable(&value_of(column)).into_owned();
            if self.is_parsable() { text } else { fit(&text, column.1) }
        };
        let separator =
            if self.is_parsable() { self.options.last("delimiter").unwrap_or("|") } else { " " };
        let end = if self.options.has("parsable2") { "" } else { separator };
        self.columns.iter().map(cell).collect::<Vec<_>>().join(separator) + end
    }
}

/// `NAME` or `NAME%WIDTH`. An abbreviation stands for the first field that begins with it.
fn column(text: &str, fields: &[Column]) -> Result<Column> {
    let (name, width) = text.split_once('%').map_or((text, None), |(n, w)| (n, Some(w)));
    let begins_so = |(known, _): &&Column| {
        known.get(..name.len().max(1)).is_some_and(|start| start.eq_ignore_ascii_case(name))
    };
    let field = fields.iter().find(begins_so);
    let &(name, default) =
        field.with_context(|| format!("Berth does not have the field {name}"))?;
    let width = width.map_or(Ok(default), str::parse);
    Ok((name, width.with_context(|| format!("{text} has no width"))?))
}

fn fit(text: &str, width: i16) -> String {
    let size = usize::from(width.unsigned_abs());
    match (text.chars().count() > size, width < 0) {
        _ if size == 0 => text.to_owned(),
        (true, _) => format!("{text:.*}+", size - 1),
        (_, true) => format!("{text:size$}"),
        _ => format!("{text:>size$}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_has_its_width_and_no_format_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        let alphabet: Vec<char> = "jJ%-19é,".chars().collect();
        let mut text = || -> String {
            (0..random.usize(..8)).map(|_| alphabet[random.usize(..alphabet.len())]).collect()
        };
        let options = Options::default();
        for _ in 0..5000 {
            let Ok(table) = Table::new(&text(), &[("Job", 4)], &options) else { continue };
            let value = text();
            for (_, width) in table.columns.into_iter().filter(|(_, width)| *width != 0) {
                assert_eq!(fit(&value, width).chars().count(), usize::from(width.unsigned_abs()));
            }
        }
    }
}
