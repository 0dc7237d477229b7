//! What init and the executor tell each other, one message to a packet.

use std::{
    fs::File,
    io::{self, BufReader, IoSlice, IoSliceMut, Seek, Write},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::model::{OsText, WindowSize};

const MAX_PACKET: usize = 16 << 10;

/// From init, in this order. Init exits once the container has no other process.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// Init is inside the fence, has dropped its privileges, and dies if the executor does.
    Fenced,
    /// Comes with the descriptor of the `--output` file.
    OutputFile,
    /// Comes with the far side of the command's terminal.
    Terminal,
    /// Comes with the far end of a guest's pipe: for its input, its output, and then its errors.
    Pipe,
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
    /// Comes with the channel of an [`ExecCommand`].
    Admit,
}

/// A further command for a running container.
#[derive(Serialize, Deserialize)]
pub struct ExecCommand {
    pub command: Vec<OsText>,
    /// Adds to the task's.
    pub environment: Vec<OsText>,
    pub terminal: Option<WindowSize>,
}

impl ExecCommand {
    /// Gives a channel on which init reports on it. When that is dropped, the guest is killed.
    pub fn send_to(&self, init: &Channel) -> io::Result<Channel> {
        let (ours, theirs) = Channel::pair()?;
        // It may be too large for a packet.
        let mut file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC)?);
        file.write_all(&serde_json::to_vec(self)?)?;
        file.rewind()?;
        ours.send(&(), Some(file.as_fd()))?;
        init.send(&Order::Admit, Some(theirs.as_fd()))?;
        Ok(ours)
    }

    pub(super) fn receive(channel: &Channel) -> io::Result<Self> {
        let file = channel.receive::<()>()?.and_then(|((), file)| file);
        let file = File::from(file.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(serde_json::from_reader(BufReader::new(file))?)
    }
}

pub struct Channel(pub OwnedFd);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (ours, theirs) = net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
        Ok((Self(ours), Self(theirs)))
    }

    /// Never waits.
    pub fn send(&self, message: &impl Serialize, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        let packet = serde_json::to_vec(message)?;
        net::sendmsg(
            &self.0,
            &[IoSlice::new(&packet)],
            &mut control,
            SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
        )?;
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
