//! An error with a code for programs and a message for people, and how it travels inside a gRPC
//! status or an `io::Error`.

use std::{error::Error, io};

use prost::Message;
use tonic::{Status, metadata::MetadataValue};

use super::{ErrorCode, legacy_errors, pb};

/// The status's metadata entry that holds an encoded `ErrorInfo`.
const METADATA_KEY: &str = "berth-error-bin";

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct CodedError {
    pub code: ErrorCode,
    pub message: String,
}

impl CodedError {
    /// Finds the code of a failed call: in the master's answer, or in the error of the attempt to
    /// reconnect that the call began with.
    pub fn in_status(status: &Status) -> Option<Self> {
        if let Some(transport_error) = status.source() {
            return Self::in_sources(transport_error).cloned();
        }
        let code = match status.metadata().get_bin(METADATA_KEY) {
            Some(value) => {
                let info = pb::ErrorInfo::decode(value.to_bytes().ok()?).ok()?;
                ErrorCode::from_wire(info)?
            }
            None => legacy_errors::code_of_status(status)?,
        };
        Some(Self { code, message: status.message().to_owned() })
    }

    /// Finds an `io::Error` that wraps a coded error, among `error` and its sources.
    pub fn in_sources<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        let wrapped = error.downcast_ref().and_then(io::Error::get_ref);
        match wrapped.and_then(|wrapped| wrapped.downcast_ref()) {
            Some(coded) => Some(coded),
            None => Self::in_sources(error.source()?),
        }
    }

    /// Puts `context` and a colon before the message.
    pub fn with_context(self, context: &str) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }
}

impl From<ErrorCode> for CodedError {
    fn from(code: ErrorCode) -> Self {
        Self { message: code.to_string(), code }
    }
}

impl From<CodedError> for Status {
    fn from(CodedError { code, message }: CodedError) -> Self {
        let mut status = Self::new(code.grpc_code(), message);
        let info = MetadataValue::from_bytes(&code.to_wire().encode_to_vec());
        status.metadata_mut().insert_bin(METADATA_KEY, info);
        status
    }
}

impl From<CodedError> for io::Error {
    fn from(error: CodedError) -> Self {
        Self::other(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Encodes `status` as HTTP/2 headers, and decodes it as the caller does.
    fn as_received(status: Status) -> Status {
        let response = status.into_http::<tonic::body::Body>();
        Status::from_header_map(response.headers()).unwrap()
    }

    #[test]
    fn the_code_arrives_whatever_the_message_says() {
        let codes = [
            ErrorCode::Electing,
            ErrorCode::Standby { leader_address: Some("a:1".into()) },
            ErrorCode::Standby { leader_address: None },
            ErrorCode::EtcdUnavailable,
            ErrorCode::UnknownCertificate,
            ErrorCode::LoginRequired,
            ErrorCode::TooManyStreams,
        ];
        for code in codes {
            for message in ["", "reworded", "this master does not lead: it cannot use etcd"] {
                let sent = CodedError { code: code.clone(), message: message.into() };
                let status = as_received(sent.clone().into());
                assert_eq!(CodedError::in_status(&status), Some(sent));
            }
        }
    }

    #[test]
    fn the_message_is_read_only_if_no_code_was_sent() {
        let without_code = || Status::unavailable("this master does not lead: it cannot use etcd");
        let found = CodedError::in_status(&as_received(without_code()));
        assert_eq!(found.unwrap().code, ErrorCode::EtcdUnavailable);

        let unknown_code = pb::ErrorInfo { code: 999, ..Default::default() }.encode_to_vec();
        let damaged = vec![0xff];
        for info in [unknown_code, damaged] {
            let mut status = without_code();
            status.metadata_mut().insert_bin(METADATA_KEY, MetadataValue::from_bytes(&info));
            assert_eq!(CodedError::in_status(&as_received(status)), None);
        }
    }
}
