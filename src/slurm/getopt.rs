//! Reads options as GNU's `getopt_long` does, with any abbreviation that is not ambiguous.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Argument {
    None,
    Required,
    /// Only if it is attached, as in `--nice=5`.
    Optional,
}

#[derive(Clone, Copy, Debug)]
pub struct Spec {
    pub name: &'static str,
    letter: Option<char>,
    argument: Argument,
}

/// An option, or its value, cannot be read.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct BadOption(pub String);

/// An option by its full name. The value is empty if it has none.
pub type Found = (&'static str, String);

/// The options of a command line, in their order.
#[derive(Clone, Default)]
pub struct Options(pub Vec<Found>);

impl Options {
    pub fn last(&self, wanted: &str) -> Option<&str> {
        self.0.iter().rfind(|(name, _)| *name == wanted).map(|(_, value)| value.as_str())
    }

    pub fn has(&self, name: &str) -> bool {
        self.last(name).is_some()
    }

    /// Adds the options that `variables` stand for, unless the command line has them.
    pub fn or_from_environment(mut self, variables: &'static str) -> Self {
        let unset: Vec<Found> = from_environment(variables)
            .map(|(_, found)| found)
            .filter(|(name, _)| !self.has(name))
            .collect();
        self.0.extend(unset);
        self
    }

    /// The values of an option that may be repeated, as one list.
    pub fn joined(&self, wanted: &str) -> Option<String> {
        let given = self.0.iter().filter(|(name, _)| *name == wanted);
        self.has(wanted).then(|| given.map(|(_, value)| &**value).collect::<Vec<_>>().join(","))
    }
}

/// `variables` are pairs such as `SBATCH_TIMELIMIT=time`. Gives each that is set, with its option.
pub fn from_environment(variables: &'static str) -> impl Iterator<Item = (&'static str, Found)> {
    variables.split_whitespace().filter_map(|pair| {
        let (variable, name) = pair.split_once('=')?;
        let value = std::env::var(variable)
            .ok()
            .filter(|value| !value.is_empty() || name == "exclusive")?;
        Some((variable, (name, value)))
    })
}

/// Reads a list such as `hold,H time,t= nice?`. `=` marks a required value, and `?` an optional one.
pub fn specs(list: &'static str) -> impl Iterator<Item = Spec> {
    list.split_whitespace().map(|entry| {
        let argument = match entry.chars().last() {
            Some('=') => Argument::Required,
            Some('?') => Argument::Optional,
            _ => Argument::None,
        };
        let names = entry.trim_end_matches(['=', '?']);
        let (name, letter) = names.split_once(',').unwrap_or((names, ""));
        Spec { name, letter: letter.chars().next(), argument }
    })
}

/// Returns the options, and the words from the first that is none.
pub fn leading<'a>(
    specs: &[Spec],
    mut words: &'a [String],
) -> Result<(Vec<Found>, &'a [String]), BadOption> {
    let mut found = Vec::new();
    while let [word, rest @ ..] = words
        && word.starts_with('-')
        && word != "-"
    {
        words = rest;
        let mut next_word = |spec: &Spec| {
            let (value, rest) = words.split_first().ok_or_else(|| {
                BadOption(format!("option '--{}' requires an argument", spec.name))
            })?;
            words = rest;
            Ok(value.clone())
        };
        if word == "--" {
            break;
        } else if let Some(long) = word.strip_prefix("--") {
            let (name, value) = long.split_once('=').map_or((long, None), |(n, v)| (n, Some(v)));
            let spec = by_prefix(specs, name)?;
            let value = match (spec.argument, value) {
                (Argument::None, Some(_)) => {
                    return Err(BadOption(format!("option '--{}' takes no argument", spec.name)));
                }
                (Argument::Required, None) => next_word(spec)?,
                (_, value) => value.unwrap_or_default().to_owned(),
            };
            found.push((spec.name, value));
            continue;
        }
        let mut letters = word[1..].chars();
        while let Some(letter) = letters.next() {
            let spec = specs.iter().find(|spec| spec.letter == Some(letter));
            let spec = spec.ok_or_else(|| BadOption(format!("invalid option -- '{letter}'")))?;
            let value = match spec.argument {
                Argument::None => String::new(),
                Argument::Required if letters.as_str().is_empty() => next_word(spec)?,
                _ => letters.by_ref().collect(),
            };
            found.push((spec.name, value));
        }
    }
    Ok((found, words))
}

/// The same, for a command whose options may also follow its other words.
pub fn anywhere(
    lists: &[&'static str],
    mut words: &[String],
) -> Result<(Options, Vec<String>), BadOption> {
    let specs: Vec<Spec> = lists.iter().copied().flat_map(specs).collect();
    let (mut options, mut others) = (Vec::new(), Vec::new());
    while !words.is_empty() {
        let (found, rest) = leading(&specs, words)?;
        options.extend(found);
        others.extend(rest.first().cloned());
        words = rest.get(1..).unwrap_or_default();
    }
    Ok((Options(options), others))
}

fn by_prefix<'a>(specs: &'a [Spec], prefix: &str) -> Result<&'a Spec, BadOption> {
    let matches: Vec<&Spec> = specs.iter().filter(|spec| spec.name.starts_with(prefix)).collect();
    match (matches.iter().find(|spec| spec.name == prefix), &matches[..]) {
        (Some(spec), _) | (None, [spec]) => Ok(spec),
        (None, []) => Err(BadOption(format!(
            "unrecognized option '--{prefix}'\n  help: \"Coming from Slurm\", in the manual, lists those that Berth has"
        ))),
        (None, _) => {
            let names: Vec<String> =
                matches.iter().map(|spec| format!("--{}", spec.name)).collect();
            Err(BadOption(format!("option '--{prefix}' is ambiguous: {}", names.join(", "))))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<String, String> {
        let specs: Vec<Spec> = specs("hold,H time,t= time-min= nice?").collect();
        let words: Vec<String> = line.split(' ').map(str::to_owned).collect();
        let (found, rest) = leading(&specs, &words).map_err(|error| error.0)?;
        let found = found.iter().map(|(name, value)| format!("{name}:{value}"));
        Ok(found.chain(rest.iter().cloned()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn options_are_read_as_getopt_reads_them() {
        assert_eq!(
            read("-Ht5 -t -6 --time=7 --time- 8").unwrap(),
            "hold: time:5 time:-6 time:7 time-min:8"
        );
        assert_eq!(read("--n=1 --nice 2 -H").unwrap(), "nice:1 nice: 2 -H");
        assert_eq!(read("-- -H").unwrap(), "-H");
        for (line, error) in [
            ("--ti=1", "ambiguous"),
            ("--hold=1", "takes no"),
            ("-t", "requires"),
            ("-é", "invalid"),
        ] {
            assert!(read(line).unwrap_err().contains(error), "{line}");
        }
    }
}
