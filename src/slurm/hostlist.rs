//! Lists of nodes, such as `gpu[01-03,7],head`.

use anyhow::{Context, Result, ensure};

const MAX_HOSTS: usize = 65_536;
const MAX_NAME_BYTES: usize = 255;

/// Splits at the commas and spaces that are not in brackets.
pub fn entries(list: &str) -> impl Iterator<Item = &str> {
    let mut is_in_brackets = false;
    let ends_entry = move |c: char| {
        is_in_brackets = c == '[' || (is_in_brackets && c != ']');
        !is_in_brackets && (c == ',' || c.is_whitespace())
    };
    list.split(ends_entry).filter(|entry| !entry.is_empty())
}

pub fn expand(list: &str) -> Result<Vec<String>> {
    let mut hosts = Vec::new();
    for entry in entries(list) {
        hosts.extend(expand_entry(entry)?);
        ensure!(hosts.len() <= MAX_HOSTS, "a list may have {MAX_HOSTS} hosts");
    }
    Ok(hosts)
}

fn expand_entry(mut entry: &str) -> Result<Vec<String>> {
    ensure!(!entry.contains("[]"), "a `[]` is empty");
    let mut names = vec![String::new()];
    while !entry.is_empty() {
        let (text, ranges) = entry.split_once('[').unwrap_or((entry, "]"));
        let (ranges, rest) = ranges.split_once(']').context("a `[` is not closed")?;
        let numbers = if ranges.is_empty() { vec![String::new()] } else { numbers(ranges)? };
        ensure!(names.len() * numbers.len() <= MAX_HOSTS, "a list may have {MAX_HOSTS} hosts");
        let longest = |words: &[String]| words.iter().map(String::len).max().unwrap_or(0);
        let length = longest(&names) + text.len() + longest(&numbers);
        ensure!(length <= MAX_NAME_BYTES, "a host's name may have {MAX_NAME_BYTES} bytes");
        let with_each = |name: &String| -> Vec<String> {
            numbers.iter().map(|number| format!("{name}{text}{number}")).collect()
        };
        names = names.iter().flat_map(with_each).collect();
        entry = rest;
    }
    Ok(names)
}

fn numbers(ranges: &str) -> Result<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let ends = first.parse::<u32>().ok().zip(last.parse::<u32>().ok());
        let ends = ends.filter(|(from, to)| from <= to && first.len() <= 16);
        let (from, to) = ends.with_context(|| format!("`{range}` is not a range"))?;
        ensure!(
            numbers.len() + ((to - from) as usize) < MAX_HOSTS,
            "a list may have {MAX_HOSTS} hosts"
        );
        numbers.extend((from..=to).map(|number| format!("{number:0width$}", width = first.len())));
    }
    Ok(numbers)
}

/// Keeps the order, because scripts take the first node for the one that they run on.
pub fn compress(hosts: &[String]) -> String {
    let parts: Vec<(&str, &str)> = hosts.iter().map(|host| split_number(host)).collect();
    let is_alike =
        |a: &(&str, &str), b: &(&str, &str)| a.0 == b.0 && !a.1.is_empty() && !b.1.is_empty();
    let follows = |a: &(&str, &str), b: &(&str, &str)| {
        a.1.parse::<u32>().is_ok_and(|n| format!("{:0width$}", n + 1, width = a.1.len()) == b.1)
    };
    let range = |run: &[(&str, &str)]| match run {
        [first, .., last] => format!("{}-{}", first.1, last.1),
        _ => run[0].1.to_owned(),
    };
    let entry = |group: &[(&str, &str)]| match group {
        [(prefix, digits)] => format!("{prefix}{digits}"),
        _ => {
            let ranges: Vec<String> = group.chunk_by(follows).map(range).collect();
            format!("{}[{}]", group[0].0, ranges.join(","))
        }
    };
    parts.chunk_by(is_alike).map(entry).collect::<Vec<_>>().join(",")
}

/// The number has nine digits at most, so that it fits in 32 bits.
fn split_number(host: &str) -> (&str, &str) {
    let digits = host.bytes().rev().take(9).take_while(u8::is_ascii_digit).count();
    host.split_at(host.len() - digits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_hosts_come_back_from_their_list_in_order() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut host = |_| {
                let (prefix, width) = (["a", "b-1x"][random.usize(..2)], random.usize(..4));
                if width == 0 {
                    prefix.to_owned()
                } else {
                    format!("{prefix}{:0width$}", random.u32(8..12))
                }
            };
            let hosts: Vec<String> = (0..6).map(&mut host).collect();
            assert_eq!(expand(&compress(&hosts)).unwrap(), hosts);
        }
    }

    #[test]
    fn a_list_that_is_broken_or_huge_is_refused() {
        for list in ["a[1", "a[2-1]", "a[x]", "a[0-4294967295]", "a[1-999]b[1-999]"] {
            assert!(expand(list).is_err(), "{list}");
        }
    }
}
