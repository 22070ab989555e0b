//! The peers file: each line has a container's address and port, and then the host's address and port that publish it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

const MAX_BYTES: u64 = 1 << 20;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Peers {
    pub hosts: HashMap<SocketAddr, SocketAddr>,
    /// The reverse.
    pub containers: HashMap<SocketAddr, SocketAddr>,
}

/// A missing file is an empty one.
pub fn read(path: &Path) -> Result<String> {
    let mut text = String::new();
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        file => drop(file?.take(MAX_BYTES + 1).read_to_string(&mut text)?),
    }
    ensure!(text.len() as u64 <= MAX_BYTES, "it is larger than 1 MiB");
    Ok(text)
}

/// Returns the file's text if it is good.
pub fn check(path: &Path) -> Result<String> {
    let text = read(path).and_then(|text| Peers::parse(&text).map(|_| text));
    text.with_context(|| path.display().to_string())
}

impl Peers {
    pub fn parse(text: &str) -> Result<Self> {
        let mut peers = Self::default();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            peers.add(line).with_context(|| format!("line {number}"))?;
        }
        Ok(peers)
    }

    fn add(&mut self, line: &str) -> Result<()> {
        let words = line
            .split('#')
            .next()
            .unwrap_or_default()
            .split(|it: char| it.is_whitespace() || ",;=".contains(it));
        let (container, host) = match Vec::from_iter(words.filter(|word| !["", "->"].contains(word)))[..] {
            [] => return Ok(()),
            [container, host] => (endpoint(container)?, endpoint(host)?),
            _ => bail!(
                "expected the container's ADDRESS:PORT and then the host's, such as 10.0.9.2:80 192.0.2.2:8080"
            ),
        };
        ensure!(container.is_ipv4() == host.is_ipv4(), "{container} and {host} are of different families");
        for (map, key, value) in [(&mut self.hosts, container, host), (&mut self.containers, host, container)]
        {
            let earlier = *map.entry(key).or_insert(value);
            ensure!(earlier == value, "an earlier line pairs {key} with {earlier}");
        }
        Ok(())
    }
}

fn endpoint(word: &str) -> Result<SocketAddr> {
    let shown = String::from_iter(word.chars().take(64));
    let parsed = word.parse::<SocketAddr>().ok().filter(|it| it.port() != 0);
    let parsed = parsed.with_context(|| format!("{shown:?} is not an IP address with a port"))?;
    let address = parsed.ip().to_canonical();
    ensure!(!crate::agent::is_local(address), "{shown} can never be another machine's address");
    Ok((address, parsed.port()).into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_bad_line_is_named_with_its_cause() {
        for (line, cause) in [
            ("10.0.9.3:80", "expected the container's"),
            ("10.0.9.3 192.0.2.2:81", "\"10.0.9.3\" is not an IP address with a port"),
            ("10.0.9.3:80 [::ffff:127.0.0.1]:81", "never be another machine's"),
            ("10.0.9.3:80 [2001:db8::2]:81", "different families"),
            ("10.0.9.2:80 192.0.2.2:81", "an earlier line pairs 10.0.9.2:80"),
            ("10.0.9.3:80 192.0.2.2:8080", "an earlier line pairs 192.0.2.2:8080"),
        ] {
            let error =
                format!("{:#}", Peers::parse(&format!("10.0.9.2:80 192.0.2.2:8080\n\n{line}")).unwrap_err());
            assert!(error.starts_with("line 3: ") && error.contains(cause), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_file_as_people_type_it_reads_as_a_clean_one(
            start in "\u{feff}?(# peers\r?\n)?[ \t]*",
            between in "[ \t\u{a0}]+| -> | ?[=,;] ?",
            end in "[ \t]*(#[^\n]*)?(\r?\n){0,3}",
        ) {
            let typed = Peers::parse(&format!("{start}10.0.9.2:80{between}192.0.2.2:8080{end}")).unwrap();
            prop_assert_eq!(typed, Peers::parse("10.0.9.2:80 192.0.2.2:8080").unwrap());
        }

        #[test]
        fn any_text_is_read_or_refused_by_line(text in "(.{0,20}[ \n]){0,5}") {
            prop_assert!(Peers::parse(&text).err().is_none_or(|error| error.to_string().starts_with("line ")));
        }
    }
}
