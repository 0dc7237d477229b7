//! Finds where the last lines of some output begin. A carriage return ends a line too, or a progress
//! bar that redraws itself for hours would be a single line.

pub struct TailScanner {
    wanted: u64,
    /// The byte after those that have yet to be scanned.
    following: Option<u8>,
}

impl TailScanner {
    pub fn new(lines: u64) -> Self {
        Self { wanted: lines, following: None }
    }

    /// Takes the output's blocks from the last to the first. Returns the position in `block` at which
    /// the wanted lines begin, if they do in this one.
    pub fn find_start(&mut self, block: &[u8]) -> Option<usize> {
        if self.wanted == 0 {
            return Some(block.len());
        }
        for (at, &byte) in block.iter().enumerate().rev() {
            let begins_line = match (byte, self.following.replace(byte)) {
                // The final line end begins no line, and a terminal's CR LF is one line end.
                (_, None) | (b'\r', Some(b'\n' | b'\r')) => false,
                (byte, Some(_)) => matches!(byte, b'\n' | b'\r'),
            };
            self.wanted -= u64::from(begins_line);
            if self.wanted == 0 {
                return Some(at + 1);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_line_end_counts_once() {
        for (output, lines, tail) in [
            ("a\nb\n", 1, "b\n"),
            ("a\n\n", 1, "\n"),
            ("a\r\nb\r\nc\r\n", 2, "b\r\nc\r\n"),
            ("\r1%\r2%\r3%", 1, "3%"),
            ("1%\r2%\r\r\n", 1, "2%\r\r\n"),
            ("a\nb", 3, "a\nb"),
            ("a\nb", 0, ""),
        ] {
            let start = TailScanner::new(lines).find_start(output.as_bytes()).unwrap_or(0);
            assert_eq!(&output[start..], tail, "{output:?}");
        }
    }
}
