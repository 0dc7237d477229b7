//! Sizes and durations as people type and read them.

use std::time::Duration;

use super::{MEM, Scalar};

/// Longer than any job, and short enough to add to any clock.
pub const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 86_400);

const DURATION_UNITS: [(&str, u64); 5] =
    [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnitError {
    #[error("expected a size such as 512M, 4G or 1.5GiB; a bare number is MiB")]
    Size,
    #[error("expected a duration such as 500ms, 90s, 2h30m, 3d, HH:MM:SS or D-HH:MM:SS")]
    Duration,
    #[error("a bare number could be seconds or minutes; write {0}s or {0}m")]
    BareDuration(String),
    #[error("the longest duration is 100 years")]
    TooLong,
}

/// Every unit is a power of 1024.
pub fn parse_bytes(text: &str) -> Result<u64, UnitError> {
    let text = text.trim().to_ascii_lowercase();
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit: u128 = match &text[number.len()..] {
        "k" | "kb" | "ki" | "kib" => 1 << 10,
        "" | "m" | "mb" | "mi" | "mib" => 1 << 20,
        "g" | "gb" | "gi" | "gib" => 1 << 30,
        "t" | "tb" | "ti" | "tib" => 1 << 40,
        _ => return Err(UnitError::Size),
    };
    let number: Scalar = number.trim_end().parse().map_err(|_| UnitError::Size)?;
    u64::try_from(u128::from(number.thousandths()) * unit / 1000).map_err(|_| UnitError::Size)
}

/// Reads a size, and gives it in MiB, as resources count memory.
pub fn parse_size(text: &str) -> Result<Scalar, UnitError> {
    let thousandths = (u128::from(parse_bytes(text)?) * 1000).div_ceil(1 << 20);
    Scalar::from_thousandths(thousandths as u64).map_err(|_| UnitError::Size)
}

pub fn bytes_of(mib: Scalar) -> u64 {
    u64::try_from(u128::from(mib.thousandths()) * (1 << 20) / 1000).unwrap_or(u64::MAX)
}

/// An amount with its resource, such as `4 gpus`.
pub fn format_amount(resource: &str, amount: Scalar) -> String {
    format!("{amount} {}{resource}", if resource == MEM { "MiB of " } else { "" })
}

pub fn parse_duration(text: &str) -> Result<Duration, UnitError> {
    let text = text.trim().to_ascii_lowercase();
    let millis = match text.parse::<Scalar>() {
        Ok(Scalar::ZERO) => Some(0),
        Ok(_) => return Err(UnitError::BareDuration(text)),
        Err(_) if text.contains('-') => days_and_clock_millis(&text),
        Err(_) if text.contains(':') => clock_millis(&text),
        Err(_) => suffixed_millis(&text),
    };
    let duration = Duration::from_millis(millis.ok_or(UnitError::Duration)?);
    if duration > MAX_DURATION { Err(UnitError::TooLong) } else { Ok(duration) }
}

fn clock_millis(text: &str) -> Option<u64> {
    let parts: Vec<u32> = text.split(':').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let [hours, minutes @ 0..60, seconds @ 0..60] = parts[..] else { return None };
    Some((u64::from(hours) * 3600 + u64::from(minutes * 60 + seconds)) * 1000)
}

/// Slurm's `D-HH`, `D-HH:MM` and `D-HH:MM:SS`. Its `MM` and `MM:SS` are not taken, because people
/// also write those for seconds and for `HH:MM`.
fn days_and_clock_millis(text: &str) -> Option<u64> {
    let (days, clock) = text.split_once('-')?;
    let missing_fields = 2usize.checked_sub(clock.matches(':').count())?;
    let clock = clock_millis(&format!("{clock}{}", ":00".repeat(missing_fields)))?;
    Some(u64::from(days.parse::<u32>().ok()?) * 86_400_000 + clock)
}

fn suffixed_millis(mut text: &str) -> Option<u64> {
    let mut millis: u64 = 0;
    loop {
        let (number, rest) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic())?);
        let unit_len = rest.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(rest.len());
        let (_, scale) = DURATION_UNITS.iter().find(|(unit, _)| *unit == &rest[..unit_len])?;
        let number: Scalar = number.trim().parse().ok()?;
        millis = millis.saturating_add(number.thousandths().saturating_mul(*scale).div_ceil(1000));
        text = &rest[unit_len..];
        if text.is_empty() {
            return Some(millis);
        }
    }
}

/// Shows the two largest units, such as `2h30m`.
pub fn format_duration(duration: Duration) -> String {
    format_units(duration, 2)
}

/// Shows every unit, so that [`parse_duration`] reads the same duration back.
pub fn exact_duration(duration: Duration) -> String {
    format_units(duration, DURATION_UNITS.len())
}

fn format_units(duration: Duration, most: usize) -> String {
    let mut left = duration.as_millis() as u64;
    let units = DURATION_UNITS.iter().skip_while(move |(_, scale)| *scale > left).take(most);
    let mut text = String::new();
    for (unit, scale) in units {
        if left >= *scale {
            text += &format!("{}{unit}", left / scale);
        }
        left %= scale;
    }
    if text.is_empty() { "0s".to_owned() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (text, mib) in
            [("512M", 512), ("4G", 4096), ("4GiB", 4096), ("1.5g", 1536), ("128", 128)]
        {
            assert_eq!(parse_size(text), Ok(Scalar::whole(mib)), "{text}");
        }
        assert_eq!(parse_bytes("64k"), Ok(64 << 10));
        for text in ["", "G", "-1G", "4X", "4 4G", "1e12T", "4é"] {
            assert_eq!(parse_size(text), Err(UnitError::Size), "{text}");
        }
    }

    #[test]
    fn durations() {
        for (text, millis, shown) in [
            ("500ms", 500, "500ms"),
            ("90s", 90_000, "1m30s"),
            ("2h30m", 9_000_000, "2h30m"),
            ("3D", 259_200_000, "3d"),
            ("1.5h", 5_400_000, "1h30m"),
            ("01:02:03", 3_723_000, "1h2m"),
            ("1-00:00:00", 86_400_000, "1d"),
            ("2-12", 216_000_000, "2d12h"),
            ("0-01:30", 5_400_000, "1h30m"),
            ("0", 0, "0s"),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
            assert_eq!(format_duration(Duration::from_millis(millis)), shown);
        }
        assert_eq!(parse_duration("30"), Err(UnitError::BareDuration("30".into())));
        assert_eq!(parse_duration("99999999999d"), Err(UnitError::TooLong));
        for text in ["1-", "-1:00:00", "1-2-3", "1-0:60", "1-0:0:0:0", "1d-2h", "1-2h"] {
            assert_eq!(parse_duration(text), Err(UnitError::Duration), "{text}");
        }
        for text in ["", "s", "10:00", "1:60:00", "2h30", "-1s", "1w", "1é"] {
            assert_eq!(parse_duration(text), Err(UnitError::Duration), "{text}");
        }
    }
}
