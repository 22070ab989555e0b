//! Releases of Linux.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

/// The first whose connect hooks can choose the error.
pub const OLDEST: Version = Version(6, 1, 0);
/// The first in which Soft-RoCE works outside the node's own network namespace.
pub const OLDEST_FOR_RDMA: Version = Version(7, 1, 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// Whether it has commit cce436aafc2a. Without it, a signal can restart a call that the keeper has answered.
    pub fn keeps_seccomp_answers(self) -> bool {
        let mended = [Self(6, 1, 156), Self(6, 6, 112), Self(6, 12, 53)];
        self >= Self(6, 17, 3) || mended.iter().any(|it| (it.0, it.1) == (self.0, self.1) && self >= *it)
    }
}

impl FromStr for Version {
    type Err = ParseIntError;

    /// Ignores whatever follows the numbers.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text.split(|it: char| !it.is_ascii_digit() && it != '.').next().unwrap_or_default();
        let mut numbers = numbers.split('.');
        let mut next = |missing| numbers.next().unwrap_or(missing).parse();
        Ok(Self(next("")?, next("")?, next("0")?))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}.{}", self.0, self.1, self.2)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_release_is_read_whatever_follows_it(numbers: (u32, u32, u32), rest in "([-+ \n].*)?", junk: String) {
            let version = Version(numbers.0, numbers.1, numbers.2);
            prop_assert_eq!(format!("{version}{rest}").parse(), Ok(version));
            let worded = format!("v{junk}");
            prop_assert!(worded.parse::<Version>().is_err());
        }
    }
}
