//! NRI's two layers of framing: ttrpc messages, in byte streams that are multiplexed over one socket.

use std::io;

/// The runtime calls the plugin on this stream.
pub const PLUGIN_CHANNEL: u32 = 1;
/// The plugin calls the runtime on this one.
pub const RUNTIME_CHANNEL: u32 = 2;

pub const REQUEST: u8 = 1;
pub const RESPONSE: u8 = 2;

/// A channel and a length.
const CHUNK_HEADER: usize = 8;
/// A length, a call, a kind and flags.
const MESSAGE_HEADER: usize = 10;
/// ttrpc's own limit.
const MAX_PAYLOAD: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub channel: u32,
    /// Pairs a response with its request.
    pub call: u32,
    pub kind: u8,
    pub payload: Vec<u8>,
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let length = self.payload.len();
        let words = [self.channel, (MESSAGE_HEADER + length) as u32, length as u32, self.call];
        [words.map(u32::to_be_bytes).as_flattened(), &[self.kind, 0], &self.payload].concat()
    }
}

/// Reassembles frames from the socket's bytes.
#[derive(Default)]
pub struct Decoder {
    socket: Vec<u8>,
    plugin: Vec<u8>,
    runtime: Vec<u8>,
}

impl Decoder {
    /// Returns the frames that these bytes complete.
    pub fn feed(&mut self, bytes: &[u8]) -> io::Result<Vec<Frame>> {
        self.socket.extend_from_slice(bytes);
        let mut frames = Vec::new();
        while let Some(chunk) = take(&mut self.socket, CHUNK_HEADER, 4, MESSAGE_HEADER + MAX_PAYLOAD)? {
            let channel = word(&chunk, 0);
            let stream = match channel {
                PLUGIN_CHANNEL => &mut self.plugin,
                RUNTIME_CHANNEL => &mut self.runtime,
                _ => continue,
            };
            stream.extend_from_slice(&chunk[CHUNK_HEADER..]);
            while let Some(mut header) = take(stream, MESSAGE_HEADER, 0, MAX_PAYLOAD)? {
                let payload = header.split_off(MESSAGE_HEADER);
                frames.push(Frame { channel, call: word(&header, 4), kind: header[8], payload });
            }
        }
        Ok(frames)
    }
}

/// Removes a header and the body whose length it gives at `length_at`, once both have arrived.
fn take(buffer: &mut Vec<u8>, header: usize, length_at: usize, limit: usize) -> io::Result<Option<Vec<u8>>> {
    if buffer.len() < header {
        return Ok(None);
    }
    let length = word(buffer, length_at) as usize;
    if length > limit {
        let cause = format!("the runtime sent a frame of {length} bytes, over the limit of {limit}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
    }
    Ok((buffer.len() >= header + length).then(|| {
        // Keeping the rest, not the whole, frees the memory of a long list of containers.
        let rest = buffer.split_off(header + length);
        std::mem::replace(buffer, rest)
    }))
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn frames(channel: u32) -> impl Strategy<Value = Vec<Frame>> {
        let parts = (any::<u32>(), any::<u8>(), vec(any::<u8>(), 0..80));
        vec(parts.prop_map(move |(call, kind, payload)| Frame { channel, call, kind, payload }), 0..5)
    }

    fn chunks(channel: u32, frames: &[Frame], size: usize) -> Vec<Vec<u8>> {
        let stream: Vec<u8> =
            frames.iter().flat_map(|frame| frame.encode().split_off(CHUNK_HEADER)).collect();
        let chunk = |part: &[u8]| [&channel.to_be_bytes(), &(part.len() as u32).to_be_bytes(), part].concat();
        stream.chunks(size).map(chunk).collect()
    }

    fn decode(bytes: &[u8], step: usize) -> Option<Vec<Frame>> {
        let mut decoder = Decoder::default();
        let batches: io::Result<Vec<_>> = bytes.chunks(step).map(|part| decoder.feed(part)).collect();
        Some(batches.ok()?.concat())
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_header() {
        let error = Decoder::default().feed(&[0, 0, 0, 1, 1, 0, 0, 0]).unwrap_err();
        assert!(error.to_string().contains("16777216 bytes"), "{error}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn frames_survive_encoding(sent in frames(PLUGIN_CHANNEL), step in 1..50usize) {
            let bytes: Vec<u8> = sent.iter().flat_map(Frame::encode).collect();
            prop_assert_eq!(decode(&bytes, step), Some(sent));
        }

        #[test]
        fn interleaved_channels_are_kept_apart(
            plugin in frames(PLUGIN_CHANNEL),
            runtime in frames(RUNTIME_CHANNEL),
            size in 1..120usize,
            step in 1..50usize,
        ) {
            let streams =
                [chunks(PLUGIN_CHANNEL, &plugin, size), chunks(RUNTIME_CHANNEL, &runtime, size), chunks(9, &plugin, size)];
            let turns = 0..streams.iter().map(Vec::len).max().unwrap();
            let bytes: Vec<u8> =
                turns.flat_map(|turn| streams.iter().filter_map(move |stream| stream.get(turn))).flatten().copied().collect();
            let received = decode(&bytes, step).unwrap().into_iter().partition(|frame| frame.channel == PLUGIN_CHANNEL);
            prop_assert_eq!(received, (plugin, runtime));
        }

        #[test]
        fn the_outcome_of_any_bytes_does_not_depend_on_their_cuts(
            bytes in vec(prop_oneof![6 => Just(0u8), 2 => Just(1u8), 1 => any::<u8>()], 0..300),
            step in 1..50usize,
        ) {
            prop_assert_eq!(decode(&bytes, step), decode(&bytes, bytes.len() + 1));
        }
    }
}
