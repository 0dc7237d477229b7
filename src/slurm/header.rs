//! The `#SBATCH` lines at the top of a script.

use anyhow::{Context, Result, bail, ensure};

/// Slurm still reads the second, which is its old name for them.
const MARKS: [&str; 2] = ["#SBATCH", "#SLURM"];

#[derive(Debug, Default, PartialEq)]
pub struct Header {
    /// Each line's number, and its words.
    pub lines: Vec<(usize, Vec<String>)>,
    /// The first line that looks like one of them, but is indented or comes after a command.
    pub first_ignored: Option<usize>,
    /// The first line for another scheduler, which Slurm would translate.
    pub first_foreign: Option<usize>,
}

pub fn read(script: &[u8]) -> Result<Header> {
    let text = String::from_utf8_lossy(script);
    ensure!(!text.trim().is_empty(), "Batch script is empty!");
    ensure!(!text.contains('\0'), "the script has a NUL byte, so it is a program or not UTF-8");
    if text.starts_with('\u{feff}') {
        bail!("the script begins with a byte order mark\n  help: save it as UTF-8 without one");
    }
    ensure!(
        text.starts_with("#!"),
        "This does not look like a batch script\n  help: begin it with a line such as #!/bin/sh"
    );
    ensure!(
        !text.contains("\r\n"),
        "Batch script contains DOS line breaks (\\r\\n, CRLF)\n  help: convert it with `dos2unix`"
    );
    ensure!(
        !text.lines().next().is_some_and(|line| line.contains('\r')),
        "the script's lines end with CR alone\n  help: convert it with `mac2unix`"
    );
    let mut header = Header::default();
    let mut has_command = false;
    for (line, number) in text.lines().zip(1..) {
        let options = MARKS.iter().find_map(|mark| line.strip_prefix(mark));
        let trimmed = line.trim_start();
        if let Some(options) = options.filter(|_| !has_command) {
            let words =
                words(options).with_context(|| format!("line {number} has an unmatched quote"))?;
            header.lines.push((number, words));
        } else if !has_command && (line.starts_with("#PBS -") || line.starts_with("#BSUB -")) {
            header.first_foreign.get_or_insert(number);
        } else if trimmed.starts_with("#SBATCH -") {
            header.first_ignored.get_or_insert(number);
        }
        has_command |= !(trimmed.is_empty() || trimmed.starts_with('#'));
    }
    Ok(header)
}

/// Unlike in a shell, a `#` begins a comment in mid-word too, and a backslash does not keep a space.
fn words(text: &str) -> Option<Vec<String>> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    let mut is_escaped = false;
    for c in text.chars() {
        match c {
            _ if c.is_ascii_whitespace() && quote.is_none() => words.extend(word.take()),
            _ if is_escaped => word.get_or_insert_default().push(c),
            '\\' => {}
            _ if quote == Some(c) => quote = None,
            '"' | '\'' if quote.is_none() => {
                quote = Some(c);
                word.get_or_insert_default();
            }
            '#' if quote.is_none() => break,
            _ => word.get_or_insert_default().push(c),
        }
        is_escaped = c == '\\' && !is_escaped;
    }
    words.extend(word);
    quote.is_none().then_some(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lines_before_the_first_command_count() {
        let script = "#!/bin/sh\n#SBATCH -J a#b\n\n  # c\n #SBATCH -c2\n##SBATCH -c3\n#SBATCH-H\n:\n#SBATCH -c4";
        let lines = vec![(2, vec!["-J".to_owned(), "a".to_owned()]), (7, vec!["-H".to_owned()])];
        assert_eq!(
            read(script.as_bytes()).unwrap(),
            Header { lines, first_ignored: Some(5), first_foreign: None }
        );
    }

    #[test]
    fn line_ends_that_would_hide_the_header_are_named() {
        let error = read(b"#!/bin/sh\r#SBATCH -N2\rtrue\r").unwrap_err();
        assert!(error.to_string().contains("CR alone"));
    }

    #[test]
    fn any_words_survive_quoting_and_no_text_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = |most| -> String {
            let alphabet: Vec<char> = "a-=é #'\"\\\t".chars().collect();
            (0..random.usize(..most)).map(|_| alphabet[random.usize(..alphabet.len())]).collect()
        };
        for _ in 0..5000 {
            let original = [text(6), text(6)];
            let quoted = original.each_ref().map(|w| w.replace('\\', "\\\\").replace('"', "\\\""));
            let line = format!(" \"{}\"\t\"{}\" #{}", quoted[0], quoted[1], text(6));
            assert_eq!(words(&line).unwrap(), original, "{line}");
            if let Err(error) = read(format!("#!/bin/sh\n#SBATCH{}", text(20)).as_bytes()) {
                assert_eq!(error.to_string(), "line 2 has an unmatched quote");
            }
        }
    }
}
