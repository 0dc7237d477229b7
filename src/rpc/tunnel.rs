//! What client, master and agent share about a tunnel, which carries one gRPC call as encoded
//! messages. `proto/berth/v1/tunnel.proto` describes the protocol.

use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use tonic::{
    Code, Status,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};

use super::pb::{self, accept_tunnel_request::Kind};

pub const READ_OUTPUT: &str = "/berth.v1.OutputService/Read";
pub const DESCRIBE_IMAGES: &str = "/berth.v1.ImageService/Describe";
pub const FEED_INPUT: &str = "/berth.v1.TaskService/FeedInput";
pub const SIGNAL: &str = "/berth.v1.TaskService/Signal";
pub const EXEC: &str = "/berth.v1.TaskService/Exec";

/// The metadata in which an executor finds the uid of the user who has opened the tunnel.
pub const CALLER_UID: &str = "berth-caller-uid";
/// The code of a call to `TaskService` whose executor has exited.
pub const TASK_ENDED: Code = Code::Aborted;

/// The most input that a client sends at once. A rank's executor refuses more.
pub const MAX_INPUT_CHUNK_BYTES: usize = 256 << 10;
/// How many signals a rank takes in all. Each request repeats the list, and the executor keeps it.
pub const MAX_RANK_SIGNALS: usize = 1024;
/// The code of a tunnel to an attempt that has not started, or that must be running and is not.
pub const WRONG_TASK_STATE: Code = Code::FailedPrecondition;
/// Comes before the cause, in the error for output that cannot be read.
pub const UNREADABLE_OUTPUT: &str = "the output cannot be read: ";

/// A method's name travels on the agent's control stream, which must stay responsive.
const MAX_METHOD_NAME_BYTES: usize = 128;

/// The name of a method of `TaskService`, which need not be one that this version knows. `None`
/// for any other path, so that no client reaches `ExecutorService` on the same socket.
pub fn task_method_name(path: &str) -> Option<&str> {
    let name = path.strip_prefix("/berth.v1.TaskService/")?;
    let is_valid = (1..=MAX_METHOD_NAME_BYTES).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric());
    is_valid.then_some(name)
}

pub fn encode(message: impl Message) -> Bytes {
    message.encode_to_vec().into()
}

pub fn decode<T: Message + Default>(message: impl Buf) -> Result<T, Status> {
    T::decode(message).map_err(|error| Status::internal(error.to_string()))
}

/// A frame with one request, after which more may follow.
pub fn frame(message: Bytes) -> pb::TunnelFrame {
    pb::TunnelFrame { message: Some(message), is_last: false }
}

/// A frame with a call's last request.
pub fn last_frame(message: Bytes) -> pb::TunnelFrame {
    pb::TunnelFrame { message: Some(message), is_last: true }
}

/// What an agent sends up a tunnel.
pub enum Reply {
    Message(Bytes),
    End(Result<(), Status>),
}

impl Reply {
    /// `None` for a message that is no reply.
    pub fn from_wire(message: pb::AcceptTunnelRequest) -> Option<Self> {
        match message.kind? {
            Kind::TunnelId(_) => None,
            Kind::Message(message) => Some(Self::Message(message)),
            Kind::End(end) => Some(Self::End(match Code::from_i32(end.code) {
                Code::Ok => Ok(()),
                code => Err(Status::new(code, end.message)),
            })),
        }
    }

    pub fn into_wire(self) -> pb::AcceptTunnelRequest {
        let kind = match self {
            Self::Message(message) => Kind::Message(message),
            Self::End(Ok(())) => Kind::End(pb::TunnelEnd::default()),
            Self::End(Err(status)) => Kind::End(pb::TunnelEnd {
                code: status.code().into(),
                message: status.message().to_owned(),
            }),
        };
        pb::AcceptTunnelRequest { kind: Some(kind) }
    }
}

/// Leaves messages encoded, for calling a method whose types the caller does not know.
pub struct PassthroughCodec;

impl Codec for PassthroughCodec {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for PassthroughCodec {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for PassthroughCodec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
