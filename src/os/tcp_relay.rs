//! The TCP connection at either end of `berth forward`. Each direction ends by itself, and a relay
//! that breaks resets the connection, so that a download which is cut short never looks complete.

use std::{io, time::Duration};

use rustix::net::sockopt::set_socket_linger;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};

const CHUNK_BYTES: usize = 64 << 10;

pub struct Reader(OwnedReadHalf);

/// It holds `None` once it has written its last bytes.
pub struct Writer(Option<OwnedWriteHalf>);

pub fn split(connection: TcpStream) -> io::Result<(Reader, Writer)> {
    connection.set_nodelay(true)?;
    let (reader, writer) = connection.into_split();
    Ok((Reader(reader), Writer(Some(writer))))
}

impl Reader {
    /// Empty once the peer has sent its last bytes.
    pub async fn read(&mut self) -> io::Result<Vec<u8>> {
        let mut data = Vec::with_capacity(CHUNK_BYTES);
        self.0.read_buf(&mut data).await?;
        Ok(data)
    }
}

impl Writer {
    /// Returns false if the peer has gone. What it sent before that can still be read.
    pub async fn write(&mut self, data: &[u8], is_last: bool) -> bool {
        let Some(writer) = &mut self.0 else { return false };
        let is_written = writer.write_all(data).await.is_ok();
        if is_last {
            // Dropping it sends FIN.
            self.0 = None;
        }
        is_written
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some(writer) = self.0.take() {
            // With no time to linger, closing the socket sends RST.
            set_socket_linger(writer.as_ref(), Some(Duration::ZERO)).ok();
            writer.forget();
        }
    }
}
