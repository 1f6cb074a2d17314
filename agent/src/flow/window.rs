//! One end of a flow, with no I/O and no clock: what it has to send, what it keeps until acknowledged, and what it
//! has received. It outlives any one path.
//!
//! The window is also the credit. An end acknowledges what its reader has consumed, so it can always drain its path.

use std::{
    collections::VecDeque,
    io::IoSlice,
    time::{Duration, Instant},
};

use bytes::{Buf, Bytes};
use overlay_proto::Refusal;

use super::{
    queue::ByteQueue,
    record::{self, Decoder, Record, Violation},
};

/// What each end may send before it hears from the other.
pub const FIRST_WINDOW: usize = 256 << 10;
/// Fills 1.3 Gbit/s at 100 ms of round trip.
const MAX_WINDOW: usize = record::MAX_DATA;
/// Short of this, an acknowledgement waits for data to travel with. It must stay below the first window.
const ACK_EVERY: u64 = FIRST_WINDOW as u64 / 2;
/// On a shorter path, scheduling sets the pace and not distance.
const LEAST_RTT: Duration = Duration::from_micros(1500);

#[derive(Debug)]
pub struct Window {
    /// Bytes for the path, or nothing while there is no path.
    outgoing: Option<VecDeque<Bytes>>,
    decoder: Decoder,
    rtt: Duration,

    /// The last of what was written, which the far end may not have.
    retained: ByteQueue,
    written: u64,
    ended: bool,
    far_consumed: u64,
    far_window: usize,

    inbound: ByteQueue,
    /// These count the end as one byte.
    received: u64,
    consumed: u64,
    acknowledged: u64,
    far_ended: bool,
    window: usize,
    /// When the reader was at which offset, for measuring its pace.
    mark: Option<(Instant, u64)>,
}

impl Window {
    pub fn new() -> Self {
        Self {
            outgoing: None,
            decoder: Decoder::default(),
            rtt: LEAST_RTT,
            retained: ByteQueue::default(),
            written: 0,
            ended: false,
            far_consumed: 0,
            far_window: FIRST_WINDOW,
            inbound: ByteQueue::default(),
            received: 0,
            consumed: 0,
            acknowledged: 0,
            far_ended: false,
            window: FIRST_WINDOW,
            mark: None,
        }
    }

    /// Leaves the path. Returns how much has been received, which stays fixed until the next.
    pub fn detach(&mut self) -> u64 {
        (self.outgoing, self.decoder) = (None, Decoder::default());
        self.received
    }

    /// Takes a new path, and sends again what follows the `far_received` bytes that the far end has.
    pub fn attach(&mut self, far_received: u64, rtt: Duration) -> Result<(), Violation> {
        if far_received < self.written - self.retained.remaining() as u64 {
            return Err(Violation("it asks again for what it has acknowledged"));
        }
        self.release(far_received)?;
        (self.rtt, self.acknowledged) = (rtt.max(LEAST_RTT), 0);
        let (mut outgoing, mut prefix) = (VecDeque::new(), self.prefix(0));
        if self.retained.has_remaining() {
            record::put_data_header(&mut prefix, self.retained.remaining());
            outgoing.push_back(std::mem::take(&mut prefix).into());
            outgoing.extend(self.retained.share());
        }
        if self.ended && far_received <= self.written {
            record::put_end(&mut prefix);
        }
        self.outgoing = Some(outgoing);
        self.send(prefix.into());
        Ok(())
    }

    /// What to write to the path. The caller removes what it has written.
    pub fn outgoing(&mut self) -> Option<&mut VecDeque<Bytes>> {
        self.outgoing.as_mut().filter(|outgoing| !outgoing.is_empty())
    }

    /// How much may be written now. When memory is `scarce`, the first window is all.
    pub fn credit(&self, scarce: bool) -> usize {
        let window = if scarce { FIRST_WINDOW } else { self.far_window };
        let ready = !self.ended && self.outgoing.as_ref().is_some_and(VecDeque::is_empty);
        if ready { (self.far_consumed + window as u64).saturating_sub(self.written) as usize } else { 0 }
    }

    /// Writes `data`, which the credit must cover, without copying it.
    pub fn write(&mut self, data: Bytes) {
        let mut prefix = self.prefix(0);
        record::put_data_header(&mut prefix, data.len());
        self.send(prefix.into());
        self.send(data.clone());
        self.retain(data);
    }

    /// Copies up to `limit` bytes, which the credit must cover, into one record. Returns how many.
    pub fn write_copy(&mut self, slices: &[IoSlice<'_>], limit: usize) -> usize {
        let length = slices.iter().map(|slice| slice.len()).sum::<usize>().min(limit);
        let mut record = self.prefix(length);
        record::put_data_header(&mut record, length);
        let start = record.len();
        for slice in slices {
            record.extend_from_slice(&slice[..slice.len().min(start + length - record.len())]);
        }
        let record = Bytes::from(record);
        self.retain(record.slice(start..));
        self.send(record);
        length
    }

    pub fn end(&mut self) {
        if !std::mem::replace(&mut self.ended, true) {
            let mut record = self.prefix(0);
            record::put_end(&mut record);
            self.send(record.into());
        }
    }

    pub fn abort(&mut self, refusal: &Refusal) {
        let mut record = Vec::new();
        record::put_abort(&mut record, refusal);
        self.send(record.into());
    }

    /// Takes bytes from the path. Returns the far end's reason if it has aborted the flow.
    pub fn receive(&mut self, mut input: Bytes) -> Result<Option<Refusal>, Violation> {
        while let Some(record) = self.decoder.next(&mut input)? {
            match record {
                Record::Data(_) | Record::End if self.far_ended => return Err(Violation("data after its end")),
                Record::Data(data) if self.inbound.remaining() + data.len() > self.window => {
                    return Err(Violation("data beyond the window"));
                }
                Record::Data(data) => {
                    self.received += data.len() as u64;
                    self.inbound.push(data);
                }
                Record::End => (self.received, self.far_ended) = (self.received + 1, true),
                Record::Ack { consumed, window } => {
                    self.release(consumed)?;
                    self.far_consumed = self.far_consumed.max(consumed);
                    self.far_window = (window as usize).clamp(self.far_window, MAX_WINDOW);
                }
                Record::Abort(refusal) => return Ok(Some(refusal)),
            }
        }
        Ok(None)
    }

    /// Received, and not yet consumed.
    pub fn inbound(&self) -> &ByteQueue {
        &self.inbound
    }

    /// `now` is asked only when an acknowledgement is due. When memory is `scarce`, the window doesn't grow.
    pub fn consume(&mut self, count: usize, scarce: bool, now: impl FnOnce() -> Instant) {
        self.inbound.advance(count);
        self.consumed += count as u64;
        if self.consumed - self.acknowledged >= ACK_EVERY {
            if !scarce {
                self.tune(now());
            }
            self.acknowledge();
        }
    }

    /// Consumes the far end's end, if that is all that is left. Returns whether it was.
    pub fn consume_end(&mut self) -> bool {
        let at_end = self.far_ended && !self.inbound.has_remaining();
        if at_end && self.consumed < self.received {
            self.consumed = self.received;
            self.acknowledge();
        }
        at_end
    }

    pub fn is_readable(&self) -> bool {
        self.far_ended || self.inbound.has_remaining()
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    /// Forgets what the reader has not had, and the end with it: what is cut short must not look whole.
    pub fn discard_inbound(&mut self) {
        (self.inbound, self.far_ended) = (ByteQueue::default(), false);
    }

    /// Whether each end has consumed all of the other's stream.
    pub fn is_complete(&self) -> bool {
        self.far_consumed > self.written && self.far_ended && self.consumed == self.received
    }

    /// The memory in use, beyond what the first windows take.
    pub fn excess(&self) -> usize {
        [&self.retained, &self.inbound].iter().map(|queue| queue.remaining().saturating_sub(FIRST_WINDOW)).sum()
    }

    /// Doubles a window of which the reader took half within two round trips, since it is what holds the flow back.
    fn tune(&mut self, now: Instant) {
        let (since, from) = *self.mark.get_or_insert((now, self.consumed));
        if self.consumed - from >= self.window as u64 / 2 {
            if now < since + self.rtt * 2 {
                self.window = (self.window * 2).min(MAX_WINDOW);
            }
            self.mark = Some((now, self.consumed));
        }
    }

    fn acknowledge(&mut self) {
        let ack = self.prefix(0);
        self.send(ack.into());
    }

    /// A buffer with room for a record of `length`, which starts with an acknowledgement if there is news.
    fn prefix(&mut self, length: usize) -> Vec<u8> {
        let mut buffer = Vec::with_capacity(record::MAX_PREFIX + length);
        if std::mem::replace(&mut self.acknowledged, self.consumed) != self.consumed {
            record::put_ack(&mut buffer, self.consumed, self.window as u32);
        }
        buffer
    }

    fn send(&mut self, chunk: Bytes) {
        if let Some(outgoing) = self.outgoing.as_mut().filter(|_| !chunk.is_empty()) {
            outgoing.push_back(chunk);
        }
    }

    fn retain(&mut self, data: Bytes) {
        self.written += data.len() as u64;
        self.retained.push(data);
    }

    fn release(&mut self, far_has: u64) -> Result<(), Violation> {
        if far_has > self.written + u64::from(self.ended) {
            return Err(Violation("it acknowledges more than was sent"));
        }
        let needed = self.written.saturating_sub(far_has) as usize;
        self.retained.advance(self.retained.remaining().saturating_sub(needed));
        Ok(())
    }
}

#[cfg(test)]
mod tests;
