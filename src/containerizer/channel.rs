//! The socket between the executor and init, and their messages. Each message is one packet of
//! JSON, and may carry one descriptor.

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

/// What init tells the executor, in this order. Init exits once the container has no other process.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// Init begins a step that can hang, as on a dead file server.
    Step(Step),
    /// Comes with the descriptor of the `--output` file.
    OutputFile,
    /// Comes with that of the `--error` file.
    ErrorFile,
    /// Comes with the master side of the command's pty.
    Terminal,
    /// Comes with one end of a pipe to a `berth exec` command. It is sent three times: for standard
    /// input, output and error.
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

impl Report {
    /// `None` if the process has only been stopped or continued.
    pub fn of_end(status: rustix::process::WaitStatus) -> Option<Self> {
        let exited = status.exit_status().map(|code| Self::Exited { code });
        exited.or(status.terminating_signal().map(|signal| Self::Signalled { signal }))
    }
}

/// It names no path, because every user sees what a launch waits for.
#[derive(Clone, Copy, Debug, strum::Display, Serialize, Deserialize)]
pub enum Step {
    /// This comes first, and so is never reported.
    #[strum(to_string = "its cgroups")]
    Cgroups,
    #[strum(to_string = "its file systems and volumes")]
    Mounts,
    #[strum(to_string = "its working directory")]
    Workdir,
    #[strum(to_string = "its output file")]
    OutputFile,
    #[strum(to_string = "the folder that its TMPDIR names")]
    TempDir,
    #[strum(to_string = "its program")]
    Program,
}

/// What the executor tells init.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Send SIGTERM in the task's `StopOrder`.
    Stop,
    /// Half the grace period has passed, so send SIGTERM to the workers that have yet to get it.
    StopWorkers,
    /// Send SIGTERM to every process.
    Terminate,
    /// Send this signal to the command, or to every process.
    Signal { signal: i32, to_everyone: bool },
    /// Start a command for `berth exec`. Comes with a channel that has the [`ExecCommand`] waiting.
    Exec,
    /// Make a TCP socket for `berth forward`, and send it on the channel that comes with this.
    OpenSocket { is_ipv6: bool },
}

/// A command that `berth exec` runs in a task's container.
#[derive(Serialize, Deserialize)]
pub struct ExecCommand {
    pub command: Vec<OsText>,
    /// Added to the task's environment.
    pub environment: Vec<OsText>,
    pub terminal: Option<WindowSize>,
}

impl ExecCommand {
    /// Asks init to start the command. Returns the channel on which init reports on it. A number
    /// that is sent on that channel is a signal for the command, and dropping it kills the command.
    pub fn send_to(&self, init: &Channel) -> io::Result<Channel> {
        let (ours, theirs) = Channel::pair()?;
        // The command may be too large for a packet, so it travels in a memfd.
        let mut file = File::from(memfd_create("exec-command", MemfdFlags::CLOEXEC)?);
        file.write_all(&serde_json::to_vec(self)?)?;
        file.rewind()?;
        ours.send(&(), Some(file.as_fd()))?;
        init.send(&Order::Exec, Some(theirs.as_fd()))?;
        Ok(ours)
    }

    pub(super) fn receive(channel: &Channel) -> io::Result<Self> {
        let file = channel.receive::<()>()?.and_then(|((), file)| file);
        let file = File::from(file.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(serde_json::from_reader(BufReader::new(file))?)
    }
}

/// One end of a `SOCK_SEQPACKET` socket pair.
pub struct Channel(pub OwnedFd);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (ours, theirs) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((Self(ours), Self(theirs)))
    }

    /// Sends one message, with `file` if given. Never blocks.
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

    /// Receives one message, or fails with `WouldBlock`. Returns `None` once the peer has closed.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Option<OwnedFd>)>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut packet = [0; MAX_PACKET];
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let length = loop {
            match net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut packet)], &mut control, flags) {
                // The peer closed with messages of ours unread. Those that it sent can still be
                // read.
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
