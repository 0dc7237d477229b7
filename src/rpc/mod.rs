//! The gRPC protocol: generated code, transport, and conversion to and from the model.
//!
//! A peer may be older, newer or wrong. Defaults are filled in and input is checked here alone.

mod address;
mod agent_link;
mod backoff;
pub mod caller_limits;
mod coded_error;
mod common;
mod credentials;
mod enums;
mod error_code;
mod fetch;
mod gpu;
mod introspection;
mod leader_discovery;
mod legacy_errors;
mod route;
pub mod socket_file;
pub mod standby_notice;
pub mod tls;
mod tls_stream;
mod token;
pub mod transport;
pub mod tunnel;
pub mod vouching;

pub use address::{Address, split_host_port};
pub use backoff::Backoff;
pub use coded_error::CodedError;
pub use common::{acknowledgement, decode_update, resource_list};
pub use credentials::Credentials;
pub use enums::WireEnum;
pub use error_code::ErrorCode;
pub use introspection::introspection_routes;
pub use route::Route;
pub use tls_stream::TlsStream;
pub use token::{Fingerprint, Token};

use crate::model::wire::invalid;
pub use crate::model::{
    pb,
    wire::{WireError, decode_duration, encode_quantities, non_empty},
};

#[cfg(test)]
mod tests;
