//! Gives a GPU task that is in no gang a port for `torchrun`, whose default is 29500 for everyone.

use std::{
    net::{Ipv4Addr, TcpListener},
    ops::RangeInclusive,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use crate::spool::ExecutorConfig;

/// These lie between torchrun's default and the ports that agents offer.
const PORTS: RangeInclusive<u16> = 29_501..=30_500;
const VARIABLES: [&str; 2] = ["MASTER_PORT", "PET_MASTER_PORT"];

/// The port is the task's until the result is dropped. That is a socket with an abstract name, which
/// all agents on the host respect, and which the kernel frees however the executor ends.
pub fn assign(config: &mut ExecutorConfig) -> Option<UnixDatagram> {
    let process = &mut config.plan.process;
    if config.gpus.is_empty() || VARIABLES.iter().any(|name| process.variable(name).is_some()) {
        return None;
    }
    let (port, lock) = PORTS.into_iter().find_map(|port| Some((port, lock_if_free(port)?)))?;
    for name in VARIABLES {
        process.set_default(name, port);
    }
    Some(lock)
}

fn lock_if_free(port: u16) -> Option<UnixDatagram> {
    let name = SocketAddr::from_abstract_name(format!("berth-port-{port}")).ok()?;
    let lock = UnixDatagram::bind_addr(&name).ok()?;
    TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).ok()?;
    Some(lock)
}
