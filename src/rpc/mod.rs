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
pub mod tls;
mod token;
pub mod transport;
pub mod tunnel;

pub use backoff::Backoff;
pub use common::{acknowledgement, decode_update, resource_list};
pub use credentials::Credentials;
pub use enums::WireEnum;
pub use introspection::introspection_routes;
pub use route::{Address, NO_ETCD, Route, STANDS_BY_FOR, UNKNOWN_CERTIFICATE, split_host_port};
pub use token::{Fingerprint, Token};

use crate::model::wire::invalid;
pub use crate::model::{
    pb,
    wire::{WireError, decode_duration, encode_quantities, non_empty},
};

#[cfg(test)]
mod tests;
