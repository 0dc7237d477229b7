//! Format strings, such as `%.18i %j`.

use anyhow::{Context, Result, ensure};

use crate::model::printable;

const MAX_WIDTH: usize = 1024;

pub struct Format {
    prefix: String,
    fields: Vec<Field>,
}

struct Field {
    letter: char,
    /// 0 for as wide as the value.
    width: usize,
    is_right_aligned: bool,
    suffix: String,
}

impl Format {
    /// `is_known` says which letters are fields.
    pub fn parse(text: &str, is_known: impl Fn(char) -> bool) -> Result<Self> {
        let mut parts = text.split('%');
        let prefix = parts.next().unwrap_or_default().to_owned();
        let field = |part: &str| {
            let sized = part.strip_prefix('.').unwrap_or(part);
            let mut rest = sized.trim_start_matches(|c: char| c.is_ascii_digit()).chars();
            let digits = &sized[..sized.len() - rest.as_str().len()];
            let width = if digits.is_empty() { 0 } else { digits.parse().unwrap_or(usize::MAX) };
            ensure!(width <= MAX_WIDTH, "a field may be {MAX_WIDTH} wide");
            let letter = rest.next().context("a % has no field")?;
            ensure!(is_known(letter), "Berth does not have the field %{letter}");
            Ok(Field {
                letter,
                width,
                is_right_aligned: part.starts_with('.'),
                suffix: rest.collect(),
            })
        };
        Ok(Self { prefix, fields: parts.map(field).collect::<Result<_>>()? })
    }

    pub fn has_any(&self, letters: &[char]) -> bool {
        self.fields.iter().any(|field| letters.contains(&field.letter))
    }

    pub fn line(&self, value_of: impl Fn(char) -> String) -> String {
        let cell = |Field { letter, width, is_right_aligned, suffix }: &Field| {
            let (value, width) = (value_of(*letter), *width);
            let value = printable(&value);
            match (width, is_right_aligned) {
                (0, _) => format!("{value}{suffix}"),
                (_, true) => format!("{value:>width$.width$}{suffix}"),
                (_, false) => format!("{value:width$.width$}{suffix}"),
            }
        };
        self.prefix.clone() + &self.fields.iter().map(cell).collect::<String>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_has_its_width_whatever_its_value_and_no_format_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        let alphabet: Vec<char> = "%%.09jé |\x1b".chars().collect();
        let mut text = || -> String {
            (0..random.usize(..12)).map(|_| alphabet[random.usize(..alphabet.len())]).collect()
        };
        let fixed = Format::parse("<%.5j|%7j>", |_| true).unwrap();
        assert_eq!(fixed.line(|_| "abcdef".to_owned()), "<abcde|abcdef >");
        for _ in 0..5000 {
            let value = text();
            let line = fixed.line(|_| value.clone());
            assert!(line.chars().count() == 15 && !line.contains('\x1b'), "{line}");
            if let Ok(format) = Format::parse(&text(), |letter| letter == 'j') {
                let widths = format.fields.iter().map(|field| field.width).sum();
                assert!(format.line(|_| value.clone()).chars().count() >= widths);
            }
        }
    }
}
