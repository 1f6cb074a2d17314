//! What the two ends of a flow say to each other: a kind byte, a 24-bit length, and a body.

use bytes::{Buf, BufMut, Bytes};
use overlay_proto::Refusal;
use prost::Message;

const DATA: u8 = 1;
const ACK: u8 = 2;
const END: u8 = 3;
const ABORT: u8 = 4;

const HEADER: usize = 4;
const ACK_BODY: usize = 12;
/// Room for an acknowledgement and a data record's header.
pub const MAX_PREFIX: usize = HEADER + ACK_BODY + HEADER;
pub const MAX_DATA: usize = (1 << 24) - 1;
/// The longest body of any other record.
const MAX_CONTROL: usize = 2048;

#[derive(Debug, PartialEq)]
pub enum Record {
    /// Any part of a data record's body.
    Data(Bytes),
    /// The sender has consumed this much, and takes up to `window` more.
    Ack {
        consumed: u64,
        window: u32,
    },
    /// No data follows. It counts as one byte, so that it is acknowledged too.
    End,
    Abort(Refusal),
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the far end broke the flow's protocol: {0}")]
pub struct Violation(pub &'static str);

fn put_header(out: &mut Vec<u8>, kind: u8, length: usize) {
    out.put_u32(u32::from(kind) << 24 | length as u32);
}

pub fn put_data_header(out: &mut Vec<u8>, length: usize) {
    put_header(out, DATA, length);
}

pub fn put_ack(out: &mut Vec<u8>, consumed: u64, window: u32) {
    put_header(out, ACK, ACK_BODY);
    out.put_u64(consumed);
    out.put_u32(window);
}

pub fn put_end(out: &mut Vec<u8>) {
    put_header(out, END, 0);
}

pub fn put_abort(out: &mut Vec<u8>, refusal: &Refusal) {
    put_header(out, ABORT, refusal.encoded_len());
    out.extend(refusal.encode_to_vec());
}

#[derive(Debug, Default)]
pub struct Decoder {
    /// What is left of a data record's body.
    data_left: usize,
    /// The start of any other record.
    partial: Vec<u8>,
}

impl Decoder {
    /// Takes the next record from `input`, or all of `input` if that holds none.
    pub fn next(&mut self, input: &mut Bytes) -> Result<Option<Record>, Violation> {
        while self.data_left == 0 {
            if !self.fill(input, HEADER) {
                return Ok(None);
            }
            let (kind, length) = (self.partial[0], (&self.partial[1..]).get_uint(3) as usize);
            if kind == DATA {
                self.partial.clear();
                self.data_left = length;
                continue;
            }
            if length > MAX_CONTROL {
                return Err(Violation("a record is too long"));
            }
            if !self.fill(input, HEADER + length) {
                return Ok(None);
            }
            let mut body = &self.partial[HEADER..];
            let record = match (kind, length) {
                (ACK, ACK_BODY) => Record::Ack { consumed: body.get_u64(), window: body.get_u32() },
                (END, 0) => Record::End,
                (ABORT, _) => Record::Abort(Refusal::decode(body).map_err(|_| Violation("a malformed abort"))?),
                _ => return Err(Violation("an unknown record")),
            };
            self.partial.clear();
            return Ok(Some(record));
        }
        let data = input.split_to(self.data_left.min(input.len()));
        self.data_left -= data.len();
        Ok((!data.is_empty()).then_some(Record::Data(data)))
    }

    fn fill(&mut self, input: &mut Bytes, length: usize) -> bool {
        let count = length.saturating_sub(self.partial.len()).min(input.len());
        self.partial.extend_from_slice(&input[..count]);
        input.advance(count);
        self.partial.len() >= length
    }
}
