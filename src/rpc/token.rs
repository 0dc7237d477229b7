//! A join token. It tells a new agent or user which certificate authority to trust, and holds the
//! secret that they trade for a certificate.

use std::{fmt, str::FromStr};

use aws_lc_rs::digest::{SHA256, digest};

const PREFIX: &str = "berth1";

/// The first 128 bits of a SHA-256, which is enough that nobody can find a second preimage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint([u8; 16]);

impl Fingerprint {
    pub fn of(bytes: &[u8]) -> Self {
        let hash = digest(&SHA256, bytes);
        Self(std::array::from_fn(|index| hash.as_ref()[index]))
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

#[derive(Clone)]
pub struct Token {
    /// The fingerprint of the authority's certificate.
    pub pin: Fingerprint,
    secret: [u8; 16],
}

#[derive(Debug, thiserror::Error)]
#[error("that is not a whole token; copy all of what `berth token create` printed")]
pub struct TokenError;

impl Token {
    pub fn new(pin: Fingerprint) -> Self {
        Self { pin, secret: uuid::Uuid::new_v4().into_bytes() }
    }

    /// A hash of the secret. The master stores only this.
    pub fn id(&self) -> String {
        Fingerprint::of(&self.secret).to_string()
    }
}

impl FromStr for Token {
    type Err = TokenError;

    fn from_str(text: &str) -> Result<Self, TokenError> {
        let bytes = |part| hex::FromHex::from_hex(part).map_err(|_| TokenError);
        match text.trim().split('_').collect::<Vec<_>>()[..] {
            [PREFIX, pin, secret] => {
                Ok(Self { pin: Fingerprint(bytes(pin)?), secret: bytes(secret)? })
            }
            _ => Err(TokenError),
        }
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}_{}_{}", self.pin, hex::encode(self.secret))
    }
}
