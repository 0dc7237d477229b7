//! Recovers an error's code from the message of a master that predates error codes.
//!
//! The strings are copies of what those masters send, so they never change. No other code may
//! match on a peer's message.

use tonic::{Code, Status};

use super::ErrorCode;

const NOT_LEADER: &str = "this master does not lead: ";
const ELECTING: &str = "no master leads yet";
const STANDBY_FOR: &str = "it stands by for the master at ";
const ETCD_UNAVAILABLE: &str = "it cannot use etcd";
/// Follows the leader's address, if a standby could not forward a connection there.
const FORWARDING_FAILED: &str = ", which does not answer: ";
const UNKNOWN_CERTIFICATE: &str = "this certificate has been revoked, or is newer than the backup \
                                   that the master was restored from\n  help: get a new token";

pub fn code_of_status(status: &Status) -> Option<ErrorCode> {
    match status.code() {
        Code::Unavailable => status.message().strip_prefix(NOT_LEADER).map(code_of_standby_notice),
        Code::PermissionDenied if status.message() == UNKNOWN_CERTIFICATE => {
            Some(ErrorCode::UnknownCertificate)
        }
        _ => None,
    }
}

/// `text` is a standby's account of why it does not lead.
pub fn code_of_standby_notice(text: &str) -> ErrorCode {
    let (own_state, leaders_answer) = text.split_once(FORWARDING_FAILED).unwrap_or((text, ""));
    if own_state.starts_with(ETCD_UNAVAILABLE) || leaders_answer.starts_with(ETCD_UNAVAILABLE) {
        ErrorCode::EtcdUnavailable
    } else if own_state == ELECTING {
        ErrorCode::Electing
    } else {
        let leader_address = own_state.strip_prefix(STANDBY_FOR).map(str::to_owned);
        ErrorCode::Standby { leader_address }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn standby_for(address: &str) -> ErrorCode {
        ErrorCode::Standby { leader_address: Some(address.to_owned()) }
    }

    #[test]
    fn the_messages_of_an_older_master_give_their_codes() {
        for (text, code) in [
            ("no master leads yet", ErrorCode::Electing),
            ("it stands by for the master at [::1]:7070", standby_for("[::1]:7070")),
            (
                "it stands by for a master that has no --listen",
                ErrorCode::Standby { leader_address: None },
            ),
            ("it cannot use etcd: http://a:2379: it is silent", ErrorCode::EtcdUnavailable),
            (
                "it stands by for the master at b:1, which does not answer: it is silent",
                standby_for("b:1"),
            ),
            (
                "it stands by for the master at b:1, which does not answer: it cannot use etcd: x",
                ErrorCode::EtcdUnavailable,
            ),
        ] {
            assert_eq!(code_of_standby_notice(text), code, "{text}");
            let status = Status::unavailable(format!("this master does not lead: {text}"));
            assert_eq!(code_of_status(&status), Some(code), "{text}");
        }
        let revoked = Status::permission_denied(
            "this certificate has been revoked, or is newer than the backup that the master was \
             restored from\n  help: get a new token",
        );
        assert_eq!(code_of_status(&revoked), Some(ErrorCode::UnknownCertificate));
    }

    #[test]
    fn a_message_that_quotes_those_words_gives_no_code() {
        for status in [
            Status::not_found("there is no queue `it cannot use etcd`"),
            Status::invalid_argument("this master does not lead: it cannot use etcd"),
            Status::unavailable("agent `it cannot use etcd` is not connected"),
        ] {
            assert_eq!(code_of_status(&status), None, "{status}");
        }
    }

    #[test]
    fn older_peers_still_find_the_words_that_they_match_on() {
        assert_eq!(standby_for("a:1").to_string(), format!("{STANDBY_FOR}a:1"));
        assert!(ErrorCode::EtcdUnavailable.to_string().starts_with(ETCD_UNAVAILABLE));
        assert_eq!(ErrorCode::UnknownCertificate.to_string(), UNKNOWN_CERTIFICATE);
    }
}
