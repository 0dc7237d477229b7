//! The formats of `squeue` and `sinfo`: `%.18i %j` for `--format`, and `JobID:.18,Name` for `--Format`.

use anyhow::{Context, Result, ensure};

use crate::model::printable;

const MAX_WIDTH: usize = 1024;
const DEFAULT_WIDTH_BY_NAME: usize = 20;

/// A command's fields, each as `Name,LETTER,TITLE`. The letter may be empty.
#[derive(Clone, Copy)]
pub struct Fields(pub &'static str);

#[derive(Clone, Copy)]
pub struct Field {
    pub name: &'static str,
    letter: &'static str,
    title: &'static str,
}

pub struct Format {
    prefix: String,
    columns: Vec<Column>,
}

struct Column {
    field: Field,
    /// 0 for as wide as the value.
    width: usize,
    is_right_aligned: bool,
    suffix: String,
}

impl Fields {
    fn all(self) -> impl Iterator<Item = Field> {
        self.0.split_whitespace().filter_map(|entry| {
            let mut parts = entry.split(',');
            Some(Field { name: parts.next()?, letter: parts.next()?, title: parts.next()? })
        })
    }

    pub fn by_letter(self, letter: char) -> Result<Field> {
        let found = self.all().find(|field| field.letter.starts_with(letter));
        found.with_context(|| format!("Berth does not have the field %{letter}"))
    }

    fn by_name(self, name: &str) -> Result<Field> {
        let found = self.all().find(|field| field.name.eq_ignore_ascii_case(name));
        found.with_context(|| format!("Berth does not have the field {name}"))
    }
}

/// Reads `[.][WIDTH]`, and returns whether it has the dot, the width, and the rest.
fn size(text: &str) -> Result<(bool, usize, &str)> {
    let sized = text.strip_prefix('.').unwrap_or(text);
    let rest = sized.trim_start_matches(|c: char| c.is_ascii_digit());
    let digits = &sized[..sized.len() - rest.len()];
    let width = if digits.is_empty() { 0 } else { digits.parse().unwrap_or(usize::MAX) };
    ensure!(width <= MAX_WIDTH, "a field may be {MAX_WIDTH} wide");
    Ok((text.starts_with('.'), width, rest))
}

impl Format {
    pub fn by_letters(text: &str, fields: Fields) -> Result<Self> {
        if text == "%all" {
            let lettered = fields.all().filter(|field| !field.letter.is_empty());
            let letters: Vec<String> = lettered.map(|field| format!("%{}", field.letter)).collect();
            return Self::by_letters(&letters.join("|"), fields);
        }
        let mut parts = text.split('%');
        let prefix = parts.next().unwrap_or_default().to_owned();
        let column = |part: &str| {
            let (is_right_aligned, width, rest) = size(part)?;
            let mut rest = rest.chars();
            let field = fields.by_letter(rest.next().context("a % has no field")?)?;
            Ok(Column { field, width, is_right_aligned, suffix: rest.collect() })
        };
        Ok(Self { prefix, columns: parts.map(column).collect::<Result<_>>()? })
    }

    pub fn by_names(text: &str, fields: Fields) -> Result<Self> {
        let column = |part: &str| {
            let (name, (is_right_aligned, width, suffix)) = match part.split_once(':') {
                Some((name, rest)) => (name, size(rest)?),
                None => (part, (false, DEFAULT_WIDTH_BY_NAME, "")),
            };
            let field = fields.by_name(name)?;
            Ok(Column { field, width, is_right_aligned, suffix: suffix.to_owned() })
        };
        let columns = text.split(',').filter(|part| !part.is_empty()).map(column);
        Ok(Self { prefix: String::new(), columns: columns.collect::<Result<_>>()? })
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.columns.iter().map(|column| column.field.name)
    }

    pub fn header(&self) -> String {
        self.fill(|field| field.title.to_owned())
    }

    /// `value_of` gets each field's name.
    pub fn line(&self, value_of: impl Fn(&str) -> String) -> String {
        self.fill(|field| value_of(field.name))
    }

    fn fill(&self, value_of: impl Fn(Field) -> String) -> String {
        let cell = |Column { field, width, is_right_aligned, suffix }: &Column| {
            let (value, width) = (value_of(*field), *width);
            let value = printable(&value);
            match (width, is_right_aligned) {
                (0, _) => format!("{value}{suffix}"),
                (_, true) => format!("{value:>width$.width$}{suffix}"),
                (_, false) => format!("{value:width$.width$}{suffix}"),
            }
        };
        self.prefix.clone() + &self.columns.iter().map(cell).collect::<String>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_has_its_width_whatever_its_value_and_no_format_panics() {
        const FIELDS: Fields = Fields("j,j,NAME");
        let mut random = fastrand::Rng::with_seed(1);
        let alphabet: Vec<char> = "%%.09jjé |:,\x1b".chars().collect();
        let mut text = || -> String {
            (0..random.usize(..12)).map(|_| alphabet[random.usize(..alphabet.len())]).collect()
        };
        let fixed = Format::by_letters("<%.5j|%7j>", FIELDS).unwrap();
        assert_eq!(fixed.line(|_| "abcdef".to_owned()), "<abcde|abcdef >");
        assert_eq!(Format::by_names("J:.5|,j:", FIELDS).unwrap().header(), " NAME|NAME");
        for _ in 0..5000 {
            let value = text();
            let line = fixed.line(|_| value.clone());
            assert!(line.chars().count() == 15 && !line.contains('\x1b'), "{line}");
            let formats = [Format::by_letters(&text(), FIELDS), Format::by_names(&text(), FIELDS)];
            for format in formats.into_iter().flatten() {
                let widths = format.columns.iter().map(|column| column.width).sum();
                assert!(format.line(|_| value.clone()).chars().count() >= widths);
            }
        }
    }
}
