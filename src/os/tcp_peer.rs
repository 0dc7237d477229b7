//! Finds the user at the other end of a TCP connection over loopback. TCP has no `SO_PEERCRED`, but
//! the kernel lists the peer's own socket, with its owner.

use std::net::SocketAddr;

use procfs_core::{ExplicitSystemInfo, FromReadSI, net::TcpNetEntries};

/// An IPv6 socket can connect to an IPv4 address, and is then in the second.
const TABLES: [&str; 2] = ["/proc/net/tcp", "/proc/net/tcp6"];
/// A table is read in parts, and can leave a socket out if others close meanwhile.
const TRIES: usize = 3;

/// `None` if the peer has closed its socket.
pub fn uid(own: SocketAddr, peer: SocketAddr) -> Option<u32> {
    // The parser uses only the byte order.
    let system = ExplicitSystemInfo {
        boot_time_secs: 0,
        ticks_per_second: 0,
        page_size: 0,
        is_little_endian: cfg!(target_endian = "little"),
    };
    let canonical = |address: SocketAddr| (address.ip().to_canonical(), address.port());
    let tables = (0..TRIES).flat_map(|_| TABLES);
    let mut sockets =
        tables.filter_map(|path| TcpNetEntries::from_file(path, &system).ok()).flat_map(|t| t.0);
    // A socket that has been closed has no inode, and may be listed as root's.
    let found = sockets.find(|socket| {
        socket.inode != 0
            && canonical(socket.local_address) == canonical(peer)
            && canonical(socket.remote_address) == canonical(own)
    });
    found.map(|socket| socket.uid)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_peer_has_its_user_only_while_its_socket_is_open() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let own = listener.local_addr().unwrap();
        let client = TcpStream::connect(own).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        assert_eq!(uid(own, peer), Some(nix::unistd::geteuid().as_raw()));
        drop(client);
        // Another test's fork may hold the socket for a moment.
        while let Some(found) = uid(own, peer) {
            assert_eq!(found, nix::unistd::geteuid().as_raw());
        }
    }
}
