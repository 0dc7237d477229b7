//! Times, amounts, names and text, as every shape has them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use crate::{
    model::{Quantities, Reason, Scalar},
    rpc::WireEnum,
};

/// What a state or a reason from a newer master is called.
pub(super) const UNKNOWN: &str = "UNKNOWN";

#[derive(Clone, Copy)]
pub struct Time(pub Timestamp);

impl Time {
    pub fn new(millis: i64) -> Self {
        Self(Timestamp::from_millisecond(millis).unwrap_or_default())
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:.3}", self.0))
    }
}

pub(super) fn name_of<T: WireEnum + ToString>(number: i32) -> String {
    T::from_wire(number).map_or_else(|| UNKNOWN.to_owned(), |known| known.to_string())
}

pub(super) fn reason(number: i32) -> Option<String> {
    (number != 0).then(|| name_of::<Reason>(number))
}

pub(super) fn number(amount: Scalar) -> Value {
    amount.as_whole().map_or_else(|| (amount.thousandths() as f64 / 1000.0).into(), Value::from)
}

pub fn amounts(amounts: &Quantities) -> Map<String, Value> {
    amounts.iter().map(|(name, amount)| (name.to_owned(), number(amount))).collect()
}

pub fn quantities(wire: &BTreeMap<String, u64>) -> Quantities {
    wire.try_into().unwrap_or_default()
}

pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
