//! Writing one pod's hints file.

use std::collections::HashMap;
use std::fs::{File, OpenOptions, Permissions};
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use hostlane_ebpf::guard::records::Address;
use hostlane_model::address::Family;
use hostlane_wire::HINTS_FILE;
use hostlane_wire::hints::{self, Hint, Slot};

use crate::lane::random::random_id;
use crate::snapshot::Snapshot;

/// Per family, the first and last address of the pods, and of the Services.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct AddressRanges([(u128, u128); hints::RANGES]);

impl AddressRanges {
    pub fn of(Snapshot { view, is_addon, .. }: &Snapshot) -> Self {
        let cidrs = || view.nodes.values().flat_map(|node| &node.pod_cidrs).filter(|_| !is_addon);
        let ends = || cidrs().flat_map(|cidr| [cidr.network(), cidr.broadcast()]);
        let first_ipv6 = IpAddr::V6(Ipv6Addr::UNSPECIFIED);
        let outermost = [view.addresses.range(..first_ipv6), view.addresses.range(first_ipv6..)]
            .map(|mut family| [family.next(), family.next_back()].map(|it| Some(*it?.0)));
        let pods = |family| range(ends().chain(outermost.into_iter().flatten().flatten()), family);
        let services = |family| range(view.services.keys().map(SocketAddr::ip), family);
        Self([pods(Family::V4), pods(Family::V6), services(Family::V4), services(Family::V6)])
    }
}

/// With no address, a range that holds none.
fn range(addresses: impl Iterator<Item = IpAddr>, family: Family) -> (u128, u128) {
    addresses
        .filter(|address| Family::of(*address) == family)
        .map(|address| u128::from_be_bytes(Address::from(address).0))
        .fold((u128::MAX, 0), |(first, last), address| (first.min(address), last.max(address)))
}

pub struct HintsFile {
    file: File,
    header: (bool, AddressRanges),
    /// The hint words that are in use. The file is never read back: it is in the pod's directory.
    posted: HashMap<usize, (SocketAddr, Hint)>,
}

impl HintsFile {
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
        file.write_all_at(&random_id().to_ne_bytes(), offset(hints::EPOCH_WORD))?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        if !existing {
            std::fs::rename(draft, path)?;
        }
        Ok(Self { file, header: Default::default(), posted: HashMap::new() })
    }

    /// `is_open` says whether the pod may take the lane.
    pub fn set_header(&mut self, is_open: bool, ranges: AddressRanges) {
        if std::mem::replace(&mut self.header, (is_open, ranges)) != (is_open, ranges) {
            let halves = |address: u128| [(address >> 64) as u64, address as u64];
            let words = ranges.0.iter().flat_map(|&(first, last)| [halves(first), halves(last)]).flatten();
            self.write(hints::RANGES_WORD, &words.collect::<Vec<_>>());
            self.write(hints::OPEN_WORD, &[is_open.into()]);
        }
    }

    /// A refusal that holds until about then, or else a grant.
    pub fn post(&mut self, destination: SocketAddr, refused_until: Option<Duration>) {
        let hint = refused_until.map_or(Hint::Lane, |end| Hint::Overlay { until: end.as_secs() as u32 + 1 });
        let slot = slot_of(destination);
        let posted_at = |word: &usize| self.posted.get(word).map(|(posted, _)| *posted);
        let own = slot.words.into_iter().find(|word| posted_at(word) == Some(destination));
        let free = || slot.words.into_iter().find(|word| posted_at(word).is_none());
        // By chance, so that two destinations that evict each other soon stop.
        let word = own.or_else(free).unwrap_or_else(|| slot.words[random_id() as usize & 1]);
        self.posted.insert(word, (destination, hint));
        self.write(word, &[slot.encode(hint)]);
    }

    pub fn refuses(&self, destination: SocketAddr, now: Duration) -> bool {
        let mut posted = slot_of(destination).words.into_iter().filter_map(|word| self.posted.get(&word));
        posted.any(|it| matches!(*it, (to, Hint::Overlay { until }) if to == destination && now.as_secs() < until.into()))
    }

    pub fn forget_refusals(&mut self, is_outdated: impl Fn(SocketAddr) -> bool) {
        let refusals: Vec<_> =
            self.posted.extract_if(|_, (to, hint)| *hint != Hint::Lane && is_outdated(*to)).collect();
        refusals.into_iter().for_each(|(word, _)| self.write(word, &[0]));
    }

    /// A hint that is lost costs only time.
    fn write(&self, first_word: usize, words: &[u64]) {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let _ = self.file.write_all_at(&bytes, offset(first_word));
    }
}

fn slot_of(destination: SocketAddr) -> Slot {
    Slot::of(Address::from(destination.ip()).0, destination.port())
}

fn offset(word: usize) -> u64 {
    word as u64 * 8
}
