//! What init and the executor tell each other, one message to a packet.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const MAX_PACKET: usize = 16 << 10;

/// From init, in this order. Init exits once the container has no other process.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// Init is inside the fence, has dropped its privileges, and dies if the executor does.
    Fenced,
    /// Comes with the descriptor of the `--output` file.
    OutputFile,
    /// `execve` has succeeded.
    Running,
    /// The command never ran. The exit code is the one that a shell would give, if any.
    LaunchFailed {
        message: String,
        exit_code: Option<i32>,
    },
    Exited {
        code: i32,
    },
    Signalled {
        signal: i32,
    },
}

/// To init.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Send SIGTERM to every process.
    Terminate,
}

pub struct Channel(OwnedFd);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (ours, theirs) = net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
        Ok((Self(ours), Self(theirs)))
    }

    pub fn send(&self, message: &impl Serialize, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        let packet = serde_json::to_vec(message)?;
        net::sendmsg(&self.0, &[IoSlice::new(&packet)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Never waits. `None` once the other end is closed.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Option<OwnedFd>)>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut packet = vec![0; MAX_PACKET];
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let length = loop {
            match net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut packet)], &mut control, flags) {
                // The other end closed without reading ours. Its own last words still follow.
                Err(rustix::io::Errno::CONNRESET) => continue,
                received => break received?.bytes,
            }
        };
        if length == 0 {
            return Ok(None);
        }
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        Ok(Some((serde_json::from_slice(&packet[..length])?, file)))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
