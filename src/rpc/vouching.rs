//! The messages with which an agent tells the master whom it forwards. They come before HTTP/2, and
//! `identity.proto` gives their order.

use std::io;

use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::transport::Duplex;

pub async fn send(stream: &mut impl Duplex, message: impl Message) -> io::Result<()> {
    let bytes = message.encode_to_vec();
    let length = u16::try_from(bytes.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes()[..], &bytes].concat()).await?;
    stream.flush().await
}

pub async fn receive<M: Message + Default>(stream: &mut impl Duplex) -> io::Result<M> {
    let mut bytes = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut bytes).await?;
    Ok(M::decode(&*bytes)?)
}
