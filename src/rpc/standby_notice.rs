//! What a master that does not lead sends on its TCP port, in place of serving gRPC.
//!
//! TLS's protocol negotiation (ALPN) picks the notice's format, because callers that predate error
//! codes take all of it for text.

use std::io;

use prost::Message;

use super::{CodedError, ErrorCode, legacy_errors, pb};

/// The notice is a `StandbyNotice`.
pub const PROTOBUF_PROTOCOL: &[u8] = b"berth-standby/2";
/// The notice is the message alone.
pub const TEXT_PROTOCOL: &[u8] = b"berth-standby";
/// The preferred one comes first.
pub const PROTOCOLS: [&[u8]; 2] = [PROTOBUF_PROTOCOL, TEXT_PROTOCOL];

/// A caller reads no more than this.
pub const MAX_BYTES: u64 = 4096;
/// Leaves room within [`MAX_BYTES`] for the code and the leader's address.
const MAX_MESSAGE_BYTES: usize = 2048;

pub fn encode(protocol: &[u8], error: &CodedError) -> Vec<u8> {
    let message = &error.message[..error.message.floor_char_boundary(MAX_MESSAGE_BYTES)];
    if protocol == PROTOBUF_PROTOCOL {
        let error = Some(error.code.to_wire());
        pb::StandbyNotice { error, message: message.to_owned() }.encode_to_vec()
    } else {
        message.into()
    }
}

pub fn decode(protocol: &[u8], bytes: &[u8]) -> io::Result<CodedError> {
    if protocol == PROTOBUF_PROTOCOL {
        let pb::StandbyNotice { error, message } = pb::StandbyNotice::decode(bytes)?;
        // A newer master may have a reason that this version does not know, and is still a standby.
        let code = error.and_then(ErrorCode::from_wire);
        let code = code.unwrap_or(ErrorCode::Standby { leader_address: None });
        Ok(CodedError { code, message })
    } else {
        let message = String::from_utf8_lossy(bytes).into_owned();
        Ok(CodedError { code: legacy_errors::code_of_standby_notice(&message), message })
    }
}
