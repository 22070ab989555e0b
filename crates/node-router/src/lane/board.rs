//! Writing one pod's hint board.

use std::collections::HashMap;
use std::fs::{File, OpenOptions, Permissions};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use hostlane_kernel::guard::{self, records::Address};
use hostlane_model::address::Family;
use hostlane_model::view::NodeView;
use hostlane_wire::HINTS_FILE;
use hostlane_wire::hints::{self, Hint, Slot};

/// Per family, the first and last address of the pods, and of the Services.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Spans([(u128, u128); hints::SPANS]);

impl Spans {
    pub fn of(view: &NodeView) -> Self {
        let cidrs = || view.nodes.values().flat_map(|node| &node.pod_cidrs);
        let pods = |family| span(cidrs().flat_map(|cidr| [cidr.network(), cidr.broadcast()]), family);
        let services = |family| span(view.services.keys().map(SocketAddr::ip), family);
        Self([pods(Family::V4), pods(Family::V6), services(Family::V4), services(Family::V6)])
    }
}

/// With no address, a span that holds none.
fn span(addresses: impl Iterator<Item = IpAddr>, family: Family) -> (u128, u128) {
    addresses
        .filter(|address| Family::of(*address) == family)
        .map(|address| u128::from_be_bytes(Address::from(address).0))
        .fold((u128::MAX, 0), |(first, last), address| (first.min(address), last.max(address)))
}

pub struct Board {
    file: File,
    spans: Spans,
    /// The hint words that are in use. The file is never read back: it is in the pod's directory.
    posted: HashMap<usize, (Slot, Hint)>,
}

impl Board {
    /// Keeps the file of an earlier router, since running programs have it mapped.
    pub fn open(directory: &Path, netns_cookie: u64) -> io::Result<Self> {
        let path = directory.join(HINTS_FILE);
        let draft = directory.join(format!(".{HINTS_FILE}"));
        let existing = path.exists();
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(if existing {
            &path
        } else {
            &draft
        })?;
        // Written out in full, so that a full disk fails here and not in a program that maps it.
        file.write_all_at(&[0; hints::SIZE], 0)?;
        file.write_all_at(&netns_cookie.to_ne_bytes(), offset(hints::NETNS_WORD))?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        if !existing {
            std::fs::rename(draft, path)?;
        }
        Ok(Self { file, spans: Spans::default(), posted: HashMap::new() })
    }

    pub fn set_open(&self, open: bool) {
        self.write(hints::OPEN_WORD, &[open.into()]);
    }

    pub fn set_spans(&mut self, spans: Spans) {
        if std::mem::replace(&mut self.spans, spans) != spans {
            let halves = |address: u128| [(address >> 64) as u64, address as u64];
            let words = spans.0.iter().flat_map(|&(first, last)| [halves(first), halves(last)]).flatten();
            self.write(hints::SPANS_WORD, &words.collect::<Vec<_>>());
        }
    }

    pub fn post_grant(&mut self, destination: SocketAddr) {
        self.post(destination, Hint::Lane);
    }

    pub fn post_refusal(&mut self, destination: SocketAddr, lasting: Duration) {
        self.post(destination, Hint::Overlay { until: (guard::now() + lasting).as_secs() as u32 + 1 });
    }

    pub fn forget_refusals(&mut self) {
        let refusals: Vec<_> = self.posted.extract_if(|_, (_, hint)| *hint != Hint::Lane).collect();
        refusals.into_iter().for_each(|(word, _)| self.write(word, &[0]));
    }

    fn post(&mut self, destination: SocketAddr, hint: Hint) {
        let slot = Slot::of(Address::from(destination.ip()).0, destination.port());
        let occupant = |word: &usize| self.posted.get(word).map(|(slot, _)| *slot);
        let own = slot.words.into_iter().find(|word| occupant(word) == Some(slot));
        let free = || slot.words.into_iter().find(|word| occupant(word).is_none());
        // By chance, so that two destinations that evict each other soon stop.
        let word = own.or_else(free).unwrap_or_else(|| slot.words[super::random_id() as usize & 1]);
        self.posted.insert(word, (slot, hint));
        self.write(word, &[slot.encode(hint)]);
    }

    /// A hint that is lost costs only time.
    fn write(&self, first_word: usize, words: &[u64]) {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let _ = self.file.write_all_at(&bytes, offset(first_word));
    }
}

fn offset(word: usize) -> u64 {
    word as u64 * 8
}
