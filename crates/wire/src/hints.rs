//! The hints file: the router's recent answers, in a file that a pod maps read-only.
//!
//! It spares a connect that will stay on the overlay both a host socket and a call. A wrong hint costs
//! only time, since the guard decides.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::address::Endpoint;

/// The file holds this many native-endian 64-bit words.
pub const WORDS: usize = 2048;
pub const SIZE: usize = WORDS * 8;

/// The word that is non-zero while the pod may take the lane.
pub const OPEN_WORD: usize = 0;
/// The word that holds the `SO_NETNS_COOKIE` of the pod's own network namespace.
pub const NETNS_WORD: usize = 1;
/// The word that changes with each router, which may have closed its predecessor's companions.
pub const EPOCH_WORD: usize = 2;
/// The first word of [`RANGES`] address ranges, outside which nothing is a pod or a Service. Each is four
/// words: the high and low halves of its first address, then of its last, IPv6 or IPv4-mapped.
pub const RANGES_WORD: usize = 8;
pub const RANGES: usize = 4;
pub const FIRST_SLOT: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    /// A grant was made: try it.
    Lane,
    /// Stay on the overlay until this second of `CLOCK_MONOTONIC`.
    Overlay { until: u32 },
}

/// A destination's place on the hints file: either of two words, so that two busy ones seldom evict each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    pub words: [usize; 2],
    fingerprint: u32,
}

impl Slot {
    /// `address` is IPv6 or IPv4-mapped.
    pub fn of(address: [u8; 16], port: u16) -> Self {
        let address = u128::from_be_bytes(address);
        let hash = mix(mix(mix(port.into()) ^ address as u64) ^ (address >> 64) as u64);
        let word = |bits: u16| FIRST_SLOT + usize::from(bits) % (WORDS - FIRST_SLOT);
        Self { words: [word(hash as u16), word((hash >> 16) as u16)], fingerprint: (hash >> 32) as u32 | 1 }
    }

    pub fn encode(self, hint: Hint) -> u64 {
        let until = match hint {
            Hint::Lane => 0,
            Hint::Overlay { until } => until.max(1),
        };
        u64::from(self.fingerprint) << 32 | u64::from(until)
    }

    /// `None` if the word is empty or speaks of another destination.
    pub fn decode(self, word: u64) -> Option<Hint> {
        ((word >> 32) as u32 == self.fingerprint).then_some(match word as u32 {
            0 => Hint::Lane,
            until => Hint::Overlay { until },
        })
    }
}

/// The hints file as its readers see it.
#[derive(Clone, Copy)]
pub struct Hints<'a>(&'a [AtomicU64; WORDS]);

impl<'a> Hints<'a> {
    /// `None` unless the pod may take the lane.
    pub fn open(words: &'a [AtomicU64; WORDS]) -> Option<Self> {
        Some(Self(words)).filter(|hints| hints.word(OPEN_WORD) != 0)
    }

    pub fn netns_cookie(self) -> u64 {
        self.word(NETNS_WORD)
    }

    pub fn epoch(self) -> u64 {
        self.word(EPOCH_WORD)
    }

    /// Whether the destination could be a pod or a Service.
    pub fn covers(self, destination: Endpoint) -> bool {
        let address = |index| u128::from(self.word(index)) << 64 | u128::from(self.word(index + 1));
        !destination.address.is_unspecified()
            && (0..RANGES)
                .map(|range| RANGES_WORD + 4 * range)
                .any(|first| (address(first)..=address(first + 2)).contains(&destination.address.to_bits()))
    }

    /// The router's answer, unless it has expired. `second` reads `CLOCK_MONOTONIC`.
    pub fn hint(self, destination: Endpoint, second: impl Fn() -> u64) -> Option<Hint> {
        let slot = Slot::of(destination.address.octets(), destination.port);
        slot.words.into_iter().filter_map(|index| slot.decode(self.word(index))).find(|hint| match *hint {
            Hint::Lane => true,
            Hint::Overlay { until } => second() < until.into(),
        })
    }

    fn word(self, index: usize) -> u64 {
        self.0.get(index).map_or(0, |word| word.load(Relaxed))
    }
}

fn mix(value: u64) -> u64 {
    let product = u128::from(value ^ 0x2545_f491_4f6c_dd1d) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}
