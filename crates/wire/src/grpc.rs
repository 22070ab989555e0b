//! Just enough gRPC for one call on one connection, with no allocator, runtime or I/O.
//!
//! The request is written whole, without waiting for the server's settings. Its headers are literals and
//! the reply's are skipped, so neither side of HPACK is needed.

use prost::Message;

pub const DIAL: &str = "/hostlane.v1.pod.Pod/Dial";
pub const LISTEN: &str = "/hostlane.v1.pod.Pod/Listen";
pub const INTERCEPT: &str = "/hostlane.v1.pod.Pod/Intercept";

/// The longest reply message, with room for fields that a later router adds.
pub const MAX_MESSAGE: usize = 96;
const MAX_REQUEST: usize = 192;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEADER: usize = 9;
const MESSAGE_PREFIX: usize = 5;
const STREAM: u32 = 1;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;

const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;

/// `:method: POST`, `:scheme: http`, `:authority: pod`, and the name `:path`.
const BEFORE_PATH: &[u8] = b"\x83\x86\x01\x03pod\x04";
/// `content-type` and `te`.
const AFTER_PATH: &[u8] = b"\x0f\x10\x10application/grpc\x00\x02te\x08trailers";

/// Everything that a client sends.
pub struct Request {
    bytes: [u8; MAX_REQUEST],
    length: usize,
}

impl Request {
    /// `None` if the call does not fit.
    pub fn new(path: &str, message: &impl Message) -> Option<Self> {
        let mut request = Self { bytes: [0; MAX_REQUEST], length: 0 };
        request.push(PREFACE)?;
        request.push_frame_header(0, SETTINGS, 0, 0)?;

        let headers = [BEFORE_PATH, &[path.len() as u8], path.as_bytes(), AFTER_PATH];
        request.push_frame_header(
            headers.iter().map(|part| part.len()).sum(),
            HEADERS,
            END_HEADERS,
            STREAM,
        )?;
        for part in headers {
            request.push(part)?;
        }

        let length = message.encoded_len();
        request.push_frame_header(MESSAGE_PREFIX + length, DATA, END_STREAM, STREAM)?;
        request.push(&[0])?;
        request.push(&(length as u32).to_be_bytes())?;
        message.encode(&mut request.extend(length)?).ok()?;
        Some(request)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }

    fn extend(&mut self, length: usize) -> Option<&mut [u8]> {
        let room = self.bytes.get_mut(self.length..)?.get_mut(..length)?;
        self.length += length;
        Some(room)
    }

    fn push(&mut self, bytes: &[u8]) -> Option<()> {
        self.extend(bytes.len()).map(|room| room.copy_from_slice(bytes))
    }

    fn push_frame_header(&mut self, length: usize, kind: u8, flags: u8, stream: u32) -> Option<()> {
        self.push(&(length as u32).to_be_bytes()[1..])?;
        self.push(&[kind, flags])?;
        self.push(&stream.to_be_bytes())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress<'a> {
    Incomplete,
    /// The reply's encoded message.
    Complete(&'a [u8]),
    /// The call ended without a message that this client can read.
    Failed,
}

/// Finds the reply's message in what the server sends, however that is cut up.
pub struct Reply {
    header: [u8; FRAME_HEADER],
    /// How many bytes of the current frame, header included, have been seen.
    position: usize,
    padding: usize,
    body: [u8; MESSAGE_PREFIX + MAX_MESSAGE],
    body_length: usize,
}

impl Default for Reply {
    fn default() -> Self {
        let body = [0; MESSAGE_PREFIX + MAX_MESSAGE];
        Self { header: [0; FRAME_HEADER], position: 0, padding: 0, body, body_length: 0 }
    }
}

impl Reply {
    /// Takes the next bytes. Any answer but [`Progress::Incomplete`] is the last.
    pub fn feed(&mut self, bytes: &[u8]) -> Progress<'_> {
        for &byte in bytes {
            let open = self.take(byte);
            match self.body[..self.body_length] {
                [0, 0, 0, 0, length, ref message @ ..] if message.len() == usize::from(length) => {
                    return Progress::Complete(&self.body[MESSAGE_PREFIX..self.body_length]);
                }
                _ if !open || self.body_length == self.body.len() => return Progress::Failed,
                _ => {}
            }
        }
        Progress::Incomplete
    }

    /// Returns whether more of the message may follow.
    fn take(&mut self, byte: u8) -> bool {
        let position = self.position;
        self.position += 1;
        if let Some(slot) = self.header.get_mut(position) {
            *slot = byte;
            if self.position < FRAME_HEADER {
                return true;
            }
        }

        let [high, middle, low, kind, flags, stream @ ..] = self.header;
        let end = FRAME_HEADER + u32::from_be_bytes([0, high, middle, low]) as usize;
        let ours = u32::from_be_bytes(stream) << 1 == STREAM << 1;
        if ours && kind == DATA && position >= FRAME_HEADER {
            if flags & PADDED != 0 && position == FRAME_HEADER {
                self.padding = byte.into();
            } else if position + self.padding < end
                && let Some(slot) = self.body.get_mut(self.body_length)
            {
                *slot = byte;
                self.body_length += 1;
            }
        }
        if self.position < end {
            return true;
        }
        (self.position, self.padding) = (0, 0);
        !(ours && (kind == RST_STREAM || matches!(kind, DATA | HEADERS) && flags & END_STREAM != 0))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::pod::DialRequest;

    fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
        let length = (payload.len() as u32).to_be_bytes();
        [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    }

    fn prefixed(message: &[u8]) -> Vec<u8> {
        [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
    }

    /// `None` while incomplete.
    fn read(bytes: &[u8], step: usize) -> Option<Result<Vec<u8>, ()>> {
        let mut reply = Reply::default();
        bytes.chunks(step).find_map(|chunk| match reply.feed(chunk) {
            Progress::Incomplete => None,
            Progress::Complete(message) => Some(Ok(message.to_vec())),
            Progress::Failed => Some(Err(())),
        })
    }

    #[test]
    fn a_call_that_ends_without_a_message_fails() {
        assert_eq!(read(&frame(HEADERS, END_HEADERS | END_STREAM, STREAM, b"status"), 4), Some(Err(())));
        assert_eq!(read(&frame(RST_STREAM, 0, STREAM, &[0; 4]), 4), Some(Err(())));
    }

    #[test]
    fn an_oversized_message_fails() {
        assert_eq!(read(&frame(DATA, 0, STREAM, &prefixed(&[0; MAX_MESSAGE + 1])), 7), Some(Err(())));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_message_survives_any_framing(
            message in vec(any::<u8>(), 0..=MAX_MESSAGE),
            noise in vec(any::<u8>(), 0..300),
            frame_size in 1..120usize,
            padding in proptest::option::of(0..20u8),
            step in 1..64usize,
        ) {
            let mut bytes = [frame(SETTINGS, 1, 0, &[]), frame(HEADERS, END_HEADERS, STREAM, &noise)].concat();
            for part in prefixed(&message).chunks(frame_size) {
                bytes.extend(frame(DATA, END_STREAM, STREAM + 2, &noise));
                bytes.extend(match padding {
                    Some(n) => frame(DATA, PADDED, STREAM, &[&[n], part, &vec![0; n.into()]].concat()),
                    None => frame(DATA, 0, STREAM, part),
                });
            }
            prop_assert_eq!(read(&bytes, step), Some(Ok(message)));
        }

        #[test]
        fn the_outcome_of_any_bytes_does_not_depend_on_their_cuts(
            bytes in vec(prop_oneof![4 => Just(0u8), 2 => Just(1u8), 1 => any::<u8>()], 0..400),
            step in 1..64usize,
        ) {
            prop_assert_eq!(read(&bytes, step), read(&bytes, bytes.len() + 1));
        }

        #[test]
        fn every_dial_fits_and_is_well_framed(address_high: u64, address_low: u64, port: u32) {
            let dial = DialRequest { address_high, address_low, port };
            let request = Request::new(DIAL, &dial).unwrap();
            let frames = request.as_bytes().strip_prefix(PREFACE).unwrap();
            prop_assert_eq!(read(frames, 16), Some(Ok(dial.encode_to_vec())));
        }
    }
}
