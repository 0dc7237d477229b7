//! An exact amount of one resource.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// Thousandths, in an integer: sums never drift.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Scalar(u64);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ScalarError {
    #[error("expected a number that is not negative, such as 2 or 0.5")]
    NotANumber,
    #[error("the smallest amount is 0.001")]
    TooSmall,
    #[error("the largest amount is {}", Scalar::MAX)]
    TooLarge,
}

impl Scalar {
    pub const ZERO: Self = Self(0);
    pub const ONE: Self = Self(1000);
    /// Small enough that a JSON number holds it exactly, and that sums do not overflow.
    pub const MAX: Self = Self(1_000_000_000_000_000);

    pub fn from_thousandths(thousandths: u64) -> Result<Self, ScalarError> {
        if thousandths > Self::MAX.0 { Err(ScalarError::TooLarge) } else { Ok(Self(thousandths)) }
    }

    pub fn whole(units: u64) -> Self {
        Self(units.saturating_mul(1000))
    }

    pub fn thousandths(self) -> u64 {
        self.0
    }

    pub fn floor(self) -> u64 {
        self.thousandths() / 1000
    }

    pub fn ceil(self) -> u64 {
        self.thousandths().div_ceil(1000)
    }

    pub fn as_whole(self) -> Option<u64> {
        self.0.is_multiple_of(1000).then_some(self.0 / 1000)
    }

    pub fn plus(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    pub fn times(self, count: u32) -> Self {
        Self(self.0.saturating_mul(count.into()))
    }

    pub fn checked_sub(self, other: Self) -> Option<Self> {
        self.0.checked_sub(other.0).map(Self)
    }
}

impl FromStr for Scalar {
    type Err = ScalarError;

    /// Reads the decimal digits themselves, because a float would round 1.5015 down.
    fn from_str(text: &str) -> Result<Self, ScalarError> {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let exponent: i16 = exponent.parse().map_err(|_| ScalarError::NotANumber)?;
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let digits: Vec<u8> = whole.bytes().chain(fraction.bytes()).collect();
        if digits.is_empty() || !digits.iter().all(u8::is_ascii_digit) {
            return Err(ScalarError::NotANumber);
        }
        let digit = |place: i64| {
            let found = usize::try_from(place).ok().and_then(|place| digits.get(place));
            found.map_or(0, |digit| u64::from(digit - b'0'))
        };
        let kept = whole.len() as i64 + i64::from(exponent) + 3;
        let truncated = (0..kept)
            .try_fold(0u64, |sum, place| sum.checked_mul(10)?.checked_add(digit(place)))
            .ok_or(ScalarError::TooLarge)?;
        let rounded = truncated.saturating_add(u64::from(digit(kept) >= 5));
        if rounded == 0 && digits.iter().any(|&digit| digit != b'0') {
            return Err(ScalarError::TooSmall);
        }
        Self::from_thousandths(rounded)
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.as_whole() {
            Some(whole) => write!(f, "{whole}"),
            None => {
                let fraction = format!("{:03}", self.0 % 1000);
                write!(f, "{}.{}", self.0 / 1000, fraction.trim_end_matches('0'))
            }
        }
    }
}
