//! The frames that open a flow: a two-byte length, then a protobuf message.

use std::io;

use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Holds the longest address and trail, and bounds what a peer can make us buffer.
const MAX_FRAME: usize = 16 * 1024;

fn check_length(length: usize) -> io::Result<usize> {
    let too_long = || io::Error::new(io::ErrorKind::InvalidData, format!("a frame is over {MAX_FRAME} bytes"));
    (length <= MAX_FRAME).then_some(length).ok_or_else(too_long)
}

/// Reads no further than the frame's end.
pub async fn read<M: Message + Default>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<M> {
    let mut body = vec![0; check_length(stream.read_u16().await?.into())?];
    stream.read_exact(&mut body).await?;
    Ok(M::decode(body.as_slice())?)
}

pub async fn write(stream: &mut (impl AsyncWrite + Unpin), message: &impl Message) -> io::Result<()> {
    let length = check_length(message.encoded_len())?;
    let mut frame = Vec::with_capacity(2 + length);
    frame.extend((length as u16).to_be_bytes());
    message.encode(&mut frame)?;
    stream.write_all(&frame).await?;
    stream.flush().await
}
