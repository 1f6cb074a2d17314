//! Copies bytes between two streams without looking at them.

use bytes::{Bytes, BytesMut};
use quinn::RecvStream;

use crate::link::{SendHalf, Stream};

/// Chunks taken at once, each a packet's worth.
const BATCH: usize = 64;
/// Chunks of this size on average are few enough as they are.
const LARGE: usize = 16 << 10;

/// Each direction ends by itself, so that what one still holds gets out after the other has failed.
pub async fn splice(a: Stream, b: Stream) {
    let _uses = (a.link, b.link);
    tokio::join!(copy(a.recv, b.send), copy(b.recv, a.send));
}

/// A failure drops both halves, which resets the one and stops the other.
async fn copy(mut from: RecvStream, mut to: SendHalf) -> Option<()> {
    let mut chunks = [const { Bytes::new() }; BATCH];
    while let Some(count) = from.read_chunks(&mut chunks).await.ok()? {
        match &mut chunks[..count] {
            large if large.iter().map(Bytes::len).sum::<usize>() >= count * LARGE => {
                to.write_all_chunks(large).await.ok()?
            }
            small => to.write_chunk(merge(small)).await.ok()?,
        }
    }
    to.finish();
    Some(())
}

/// quinn searches a stream's unacknowledged chunks from the start for every packet, so a few large ones are
/// cheaper than many small ones, even with a copy.
fn merge(chunks: &mut [Bytes]) -> Bytes {
    if let [only] = chunks {
        return std::mem::take(only);
    }
    let mut merged = BytesMut::with_capacity(chunks.iter().map(Bytes::len).sum());
    chunks.iter_mut().for_each(|chunk| merged.extend_from_slice(&std::mem::take(chunk)));
    merged.freeze()
}
