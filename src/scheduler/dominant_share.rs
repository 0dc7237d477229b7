//! Dominant shares, as in Dominant Resource Fairness: the largest fraction that something uses of
//! any of the cluster's resources. They are integers, so that equal fractions compare equal.

use crate::model::{Quantities, Scalar};

/// The most that stands for "all of a resource". It leaves room in 128 bits for sums, and for
/// weights in thousandths.
const MAX_DENOMINATOR: u128 = 1 << 96;

/// The numerator of a fraction. Shares from one [`ShareScale`] have the same denominator.
pub(super) type Share = u128;

/// For each resource, the share that a thousandth of one unit is worth.
pub(super) struct ShareScale(Vec<(String, Share)>);

impl ShareScale {
    /// `cluster` is the sum of all agents' resources.
    pub fn new(cluster: &Quantities) -> Self {
        let totals =
            || cluster.iter().map(|(name, amount)| (name, u128::from(amount.thousandths())));
        // A common multiple of the totals makes the divisions exact. A total that would make it too
        // large is left out, and its shares are rounded.
        let common = totals().fold(1, |common: u128, (_, total)| {
            let multiple = (common / gcd(common, total)).checked_mul(total);
            multiple.filter(|&multiple| multiple <= MAX_DENOMINATOR).unwrap_or(common)
        });
        let denominator = MAX_DENOMINATOR / common * common;
        Self(totals().map(|(name, total)| (name.to_owned(), denominator / total)).collect())
    }

    /// The dominant share of `amounts`.
    pub fn share(&self, amounts: &Quantities) -> Share {
        let share_of = |(resource, worth): &(String, Share)| {
            worth.saturating_mul(amounts.get(resource).thousandths().into())
        };
        self.0.iter().map(share_of).max().unwrap_or(0)
    }

    /// The dominant share of `amounts`, divided by a queue's weight.
    pub fn weighted_share(&self, amounts: &Quantities, weight: Scalar) -> Share {
        self.share(amounts).saturating_mul(1000) / u128::from(weight.thousandths().max(1))
    }
}

fn gcd(a: u128, b: u128) -> u128 {
    if b == 0 { a } else { gcd(b, a % b) }
}
