//! Makes the sockets of `berth forward`. A socket keeps the user and the cgroup of the process that
//! made it, whichever process then connects it.

use std::os::fd::AsFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::containerizer::Channel;

/// If this fails, the executor sees `reply` close with nothing sent.
pub fn open(is_ipv6: bool, reply: &Channel) {
    let family = if is_ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    if let Ok(socket) = socket_with(family, SocketType::STREAM, flags, None) {
        reply.send(&(), Some(socket.as_fd())).ok();
    }
}
