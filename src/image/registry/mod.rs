//! A client of the OCI distribution API, with the operator's policy on which hosts it may reach.

mod auth;
mod client;
mod connection;
mod policy;
mod status;
mod tls;

pub use self::{
    client::Registry,
    policy::{HostPattern, Mirror, Policy},
};
