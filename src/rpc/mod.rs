//! The gRPC protocol: generated code, transport, and conversion to and from the model.
//!
//! A peer may be older, newer or wrong. Defaults are filled in and input is checked here alone.

mod agent_link;
mod backoff;
mod common;
mod credentials;
mod enums;
mod gpu;
mod introspection;
mod route;
mod spec;
pub mod tls;
mod token;
pub mod transport;
pub mod tunnel;

#[allow(clippy::enum_variant_names)]
pub mod pb {
    tonic::include_proto!("berth.v1");
}

pub use backoff::Backoff;
pub use common::{acknowledgement, decode_update, encode_quantities, resource_list};
pub use credentials::Credentials;
pub use enums::WireEnum;
pub use introspection::introspection_routes;
pub use route::{Address, NO_ETCD, Route, STANDS_BY_FOR, UNKNOWN_CERTIFICATE, split_host_port};
pub use spec::decode_duration;
pub use token::{Fingerprint, Token};

use crate::model::{SpecError, printable};

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("the field `{0}` is missing")]
    Missing(&'static str),
    #[error("the field `{field}` is wrong: {}", printable(problem))]
    Invalid { field: &'static str, problem: String },
    #[error("it is of a kind that this version does not know")]
    UnknownKind,
    #[error(transparent)]
    Spec(#[from] SpecError),
}

impl From<WireError> for tonic::Status {
    fn from(error: WireError) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

fn invalid<E: ToString>(field: &'static str) -> impl FnOnce(E) -> WireError {
    move |problem| WireError::Invalid { field, problem: problem.to_string() }
}

pub fn non_empty(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

#[cfg(test)]
mod tests;
