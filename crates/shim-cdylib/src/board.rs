//! The pod's view of the hint board.

use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicU64};

use hostlane_wire::hints::{self, Hint, Slot};

use crate::address::Endpoint;
use crate::node;
use crate::sys::{self, Owned};
use crate::time::{self, Backoff};

type Words = [AtomicU64; hints::WORDS];

static MAPPING: AtomicPtr<Words> = AtomicPtr::new(ptr::null_mut());
static MISSING: Backoff = Backoff::new();

#[derive(Clone, Copy)]
pub struct Board(&'static Words);

impl Board {
    /// The board, while the pod may take the lane.
    pub fn open() -> Option<Self> {
        if MAPPING.load(Relaxed).is_null() && !MISSING.is_active() && map().is_none() {
            MISSING.start();
        }
        // SAFETY: the mapping is that long, is never removed, and is only loaded from.
        let board = Self(unsafe { MAPPING.load(Relaxed).as_ref() }?);
        (board.word(hints::OPEN_WORD) != 0).then_some(board)
    }

    pub fn netns_cookie(self) -> u64 {
        self.word(hints::NETNS_WORD)
    }

    /// Whether the destination could be a pod or a Service.
    pub fn covers(self, destination: Endpoint) -> bool {
        let address = |index| u128::from(self.word(index)) << 64 | u128::from(self.word(index + 1));
        !destination.address.is_unspecified()
            && (0..hints::SPANS)
                .map(|span| hints::SPANS_WORD + 4 * span)
                .any(|first| (address(first)..=address(first + 2)).contains(&destination.address.to_bits()))
    }

    /// The router's answer, unless it has expired.
    pub fn hint(self, destination: Endpoint) -> Option<Hint> {
        let slot = Slot::of(destination.address.octets(), destination.port);
        slot.words.into_iter().filter_map(|index| slot.decode(self.word(index))).find(|hint| match *hint {
            Hint::Lane => true,
            Hint::Overlay { until } => time::now() / 1000 < until.into(),
        })
    }

    fn word(self, index: usize) -> u64 {
        self.0.get(index).map_or(0, |word| word.load(Relaxed))
    }
}

fn map() -> Option<()> {
    let pages = sys::map_file(*Owned::open(node::HINTS.path()?).ok()?, hints::SIZE).ok()?;
    if MAPPING.compare_exchange(ptr::null_mut(), pages.cast(), Relaxed, Relaxed).is_err() {
        // SAFETY: another thread's mapping won, and nobody has seen this one.
        unsafe { sys::unmap(pages, hints::SIZE) }
    }
    Some(())
}
