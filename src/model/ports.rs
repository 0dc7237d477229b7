//! Sets of port numbers, written `[80-90, 443-443]`.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// Inclusive ranges in order, none of which touch.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ports(Vec<(u16, u16)>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PortsError {
    #[error("expected ranges of ports up to 65535, such as [31000-32000]")]
    Malformed,
    #[error("the range {0}-{1} ends before it begins")]
    Backwards(u16, u16),
    #[error("cannot take {wanted} from {present}")]
    Absent { wanted: Ports, present: Ports },
}

impl Ports {
    pub fn from_ranges(ranges: Vec<(u16, u16)>) -> Result<Self, PortsError> {
        match ranges.iter().find(|(first, last)| first > last) {
            Some(&(first, last)) => Err(PortsError::Backwards(first, last)),
            None => Ok(Self::merged(ranges)),
        }
    }

    fn merged(mut ranges: Vec<(u16, u16)>) -> Self {
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Self(ranges)
    }

    pub fn ranges(&self) -> &[(u16, u16)] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = u16> + Clone {
        self.0.iter().flat_map(|&(first, last)| first..=last)
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|&(first, last)| (first..=last).len()).sum()
    }

    pub fn contains(&self, port: u16) -> bool {
        self.0.iter().any(|&(first, last)| (first..=last).contains(&port))
    }

    pub fn union(&self, other: &Self) -> Self {
        Self::merged([self.ranges(), other.ranges()].concat())
    }

    /// What is left after taking `other`, all of which must be here.
    pub fn without(&self, other: &Self) -> Result<Self, PortsError> {
        if self.union(other) != *self {
            return Err(PortsError::Absent { wanted: other.clone(), present: self.clone() });
        }
        let mut left = Vec::new();
        let mut holes = other.0.iter().peekable();
        for &(first, last) in &self.0 {
            let mut from = Some(first);
            while let Some(&(start, end)) = holes.next_if(|hole| hole.1 <= last) {
                left.extend(from.filter(|&from| from < start).map(|from| (from, start - 1)));
                from = end.checked_add(1);
            }
            left.extend(from.filter(|&from| from <= last).map(|from| (from, last)));
        }
        Ok(Self(left))
    }
}

impl FromStr for Ports {
    type Err = PortsError;

    fn from_str(text: &str) -> Result<Self, PortsError> {
        let parse_range = |range: &str| {
            let (first, last) = range.split_once('-')?;
            Some((first.trim().parse().ok()?, last.trim().parse().ok()?))
        };
        let list = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let list = list.ok_or(PortsError::Malformed)?.trim();
        let ranges: Option<Vec<(u16, u16)>> = list.split_terminator(',').map(parse_range).collect();
        Self::from_ranges(ranges.ok_or(PortsError::Malformed)?)
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranges: Vec<String> = self.0.iter().map(|(a, b)| format!("{a}-{b}")).collect();
        write!(f, "[{}]", ranges.join(", "))
    }
}
