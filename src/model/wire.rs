//! What all conversions between the model and the protocol's messages share.

use std::{collections::BTreeMap, error::Error, time::Duration};

use super::{Quantities, Scalar, printable, units::MAX_DURATION};

/// Why a peer's message cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("the field `{0}` is missing")]
    Missing(&'static str),
    #[error("the field `{field}` is wrong: {}", printable(problem))]
    Invalid { field: &'static str, problem: String },
    #[error("it is of a kind that this version does not know")]
    UnknownKind,
    /// The message is well formed, but the spec in it fails its checks.
    #[error(transparent)]
    Spec(Box<dyn Error + Send + Sync>),
}

impl From<WireError> for tonic::Status {
    fn from(error: WireError) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

/// For `map_err`: blames an error on the named field.
pub fn invalid<E: ToString>(field: &'static str) -> impl FnOnce(E) -> WireError {
    move |problem| WireError::Invalid { field, problem: problem.to_string() }
}

/// Protobuf sends an absent string as an empty one.
pub fn non_empty(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

pub fn encode_duration(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

/// Caps the duration, so that it can be added to any clock.
pub fn decode_duration(millis: u64) -> Duration {
    Duration::from_millis(millis).min(MAX_DURATION)
}

pub fn encode_quantities(amounts: &Quantities) -> BTreeMap<String, u64> {
    amounts.iter().map(|(name, amount)| (name.to_owned(), amount.thousandths())).collect()
}

impl TryFrom<&BTreeMap<String, u64>> for Quantities {
    type Error = WireError;

    fn try_from(amounts: &BTreeMap<String, u64>) -> Result<Self, WireError> {
        let checked = amounts.iter().map(|(name, &thousandths)| {
            Scalar::from_thousandths(thousandths).map(|amount| (name.as_str(), amount))
        });
        checked.collect::<Result<_, _>>().map_err(invalid("resources"))
    }
}
