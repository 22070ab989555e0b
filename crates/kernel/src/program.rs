//! Whether a running program goes through libc, where the shim can see it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use hostlane_wire::POD_DIR;

const ELF_64_LITTLE_ENDIAN: [u8; 6] = *b"\x7fELF\x02\x01";
const GO_SECTION: &[u8] = b".go.buildinfo\0";
const SECTION_HEADER: u64 = 64;
const SEGMENT_HEADER: usize = 56;
/// The file is a pod's, so no length in it is believed beyond this.
const MAX_READ: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It makes its own system calls, even when it is linked with libc.
    Go,
    Static,
    Dynamic,
}

impl Kind {
    pub fn of(pid: u32) -> Option<Self> {
        let file = File::open(format!("/proc/{pid}/exe")).ok()?;
        Self::parse(|offset, length| {
            let mut bytes = vec![0; length.min(MAX_READ)];
            file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
        })
    }

    fn parse(read: impl Fn(u64, usize) -> Option<Vec<u8>>) -> Option<Self> {
        let header = read(0, 64).filter(|header| header.starts_with(&ELF_64_LITTLE_ENDIAN))?;
        let [segments_at, sections_at] = [32, 40].map(|at| number::<8>(&header, at));
        let [segment_count, names_index] = [56, 62].map(|at| number::<2>(&header, at));

        let names = read(sections_at.saturating_add(names_index * SECTION_HEADER), SECTION_HEADER as usize)
            .and_then(|section| read(number::<8>(&section, 24), number::<8>(&section, 32) as usize));
        if names.is_some_and(|names| names.windows(GO_SECTION.len()).any(|name| name == GO_SECTION)) {
            return Some(Self::Go);
        }
        let segments = read(segments_at, segment_count as usize * SEGMENT_HEADER)?;
        let names_a_loader = |segment| number::<4>(segment, 0) == u64::from(libc::PT_INTERP);
        Some(if segments.chunks(SEGMENT_HEADER).any(names_a_loader) { Self::Dynamic } else { Self::Static })
    }
}

pub fn has_shim(pid: u32) -> bool {
    fs::read(format!("/proc/{pid}/maps"))
        .is_ok_and(|maps| maps.windows(POD_DIR.len()).any(|part| part == POD_DIR.as_bytes()))
}

fn number<const SIZE: usize>(bytes: &[u8], at: usize) -> u64 {
    bytes.iter().skip(at).take(SIZE).rfold(0, |number, &byte| number << 8 | u64::from(byte))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn this_test_is_a_dynamic_program_without_the_shim() {
        assert_eq!(Kind::of(std::process::id()), Some(Kind::Dynamic));
        assert!(!has_shim(std::process::id()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_other_file_passes_for_go(rest in vec(prop_oneof![8 => Just(0u8), 1 => Just(255u8), 1 => any::<u8>()], 0..400)) {
            let file = [&ELF_64_LITTLE_ENDIAN[..], &rest].concat();
            let kind = Kind::parse(|offset, length| Some(file.get(offset as usize..)?.get(..length)?.to_vec()));
            prop_assert_ne!(kind, Some(Kind::Go));
        }
    }
}
