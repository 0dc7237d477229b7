//! Dominant shares, in whole numbers so that equal fractions are equal.

use crate::model::{Quantities, Scalar};

/// Leaves room in 128 bits for sums, and for weights in thousandths.
const LARGEST_WHOLE: u128 = 1 << 96;

pub(super) type Share = u128;

/// What a thousandth of each resource is worth.
pub(super) struct Scale(Vec<(String, Share)>);

impl Scale {
    pub fn new(total: &Quantities) -> Self {
        let totals = || total.iter().map(|(name, amount)| (name, u128::from(amount.thousandths())));
        // A common multiple of the totals, or of as many as will fit.
        let common = totals().fold(1, |common: u128, (_, total)| {
            let multiple = (common / gcd(common, total)).checked_mul(total);
            multiple.filter(|&multiple| multiple <= LARGEST_WHOLE).unwrap_or(common)
        });
        let whole = LARGEST_WHOLE / common * common;
        Self(totals().map(|(name, total)| (name.to_owned(), whole / total)).collect())
    }

    /// The largest fraction that it is of any resource.
    pub fn share(&self, amounts: &Quantities) -> Share {
        let of = |(name, worth): &(String, Share)| {
            worth.saturating_mul(amounts.get(name).thousandths().into())
        };
        self.0.iter().map(of).max().unwrap_or(0)
    }

    pub fn weighted_share(&self, amounts: &Quantities, weight: Scalar) -> Share {
        self.share(amounts).saturating_mul(1000) / u128::from(weight.thousandths().max(1))
    }
}

fn gcd(a: u128, b: u128) -> u128 {
    if b == 0 { a } else { gcd(b, a % b) }
}
