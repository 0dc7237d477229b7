//! The rule for `--json`: each field that the release printed is still there, with the same value.
//! New fields are allowed.

use serde_json::{Deserializer, Value};

/// The JSON values in a command's output, as an array. `berth events` prints one to a line.
#[track_caller]
pub fn parse(output: &str) -> Value {
    let values: Result<Value, _> = Deserializer::from_str(output).into_iter::<Value>().collect();
    values.unwrap_or_else(|error| panic!("{error} in {output}"))
}

/// `place` names the value in a failure's message.
#[track_caller]
pub fn assert_compatible(place: &str, current: &Value, released: &Value) {
    match (current, released) {
        (Value::Object(current), Value::Object(released)) => {
            for (key, released) in released {
                let place = format!("{place}.{key}");
                let Some(current) = current.get(key) else { panic!("{place} is missing") };
                assert_compatible(&place, current, released);
            }
        }
        (Value::Array(current), Value::Array(released)) if current.len() == released.len() => {
            for (index, (current, released)) in current.iter().zip(released).enumerate() {
                assert_compatible(&format!("{place}[{index}]"), current, released);
            }
        }
        _ => assert!(current == released, "{place} is {current}, and the release gave {released}"),
    }
}
