//! Published ports, written as for the engines' `-p`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

const MAX_PORTS: usize = 256;

/// One listener on the host, and the container's port that it leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Publication {
    pub host: SocketAddr,
    pub port: u16,
}

/// A list of `[ADDRESS:]HOST_PORT:CONTAINER_PORT`, where each port may be a range.
pub fn parse(list: &str) -> Result<Vec<Publication>> {
    let mut all = Vec::<Publication>::new();
    for entry in list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        for new in parse_entry(entry).with_context(|| format!("cannot publish {entry:?}"))? {
            let clashes = |old: &Publication| {
                let [old, new] = [old.host, new.host];
                old.port() == new.port()
                    && old.is_ipv4() == new.is_ipv4()
                    && (old.ip() == new.ip() || old.ip().is_unspecified() || new.ip().is_unspecified())
            };
            ensure!(!all.iter().any(clashes), "the host's port {} is published twice", new.host.port());
            ensure!(all.len() < 2 * MAX_PORTS, "a container can publish at most {MAX_PORTS} ports");
            all.push(new);
        }
    }
    Ok(all)
}

fn parse_entry(entry: &str) -> Result<Vec<Publication>> {
    let (entry, protocol) = entry.split_once('/').unwrap_or((entry, "tcp"));
    ensure!(
        protocol.eq_ignore_ascii_case("tcp"),
        "only TCP is swapped, so leave this one to the engine's -p"
    );
    let (addresses, host, container) = match Vec::from_iter(entry.rsplitn(3, ':'))[..] {
        [container, host] => {
            (vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()], host, container)
        }
        [container, host, address] => {
            let parsed = address.trim_matches(['[', ']']).parse::<IpAddr>();
            (vec![parsed.with_context(|| format!("{address:?} is not an IP address"))?], host, container)
        }
        _ => bail!("expected HOST_PORT:CONTAINER_PORT, such as 8080:80"),
    };
    let (host, container) = (range(host)?, range(container)?);
    ensure!(host.len() == container.len(), "the two ranges differ in length");
    let on_each =
        |(host, port)| addresses.iter().map(move |ip| Publication { host: (*ip, host).into(), port });
    Ok(host.zip(container).flat_map(on_each).collect())
}

fn range(text: &str) -> Result<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let ports = first.trim().parse().ok().zip(last.trim().parse().ok());
    let range = ports.map(|(first, last)| first..=last).filter(|it| !it.is_empty() && !it.contains(&0));
    range.with_context(|| format!("{text:?} is neither a port from 1 to 65535 nor a range of them"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn each_form_of_the_engines_flag_is_read_or_refused_with_its_cause() {
        let read =
            |list| Vec::from_iter(parse(list).unwrap().iter().map(|it| format!("{}>{}", it.host, it.port)));
        assert_eq!(read(" 8080:80/TCP, "), ["0.0.0.0:8080>80", "[::]:8080>80"]);
        assert_eq!(read("10.0.0.1:1-2:8-9,[::1]:1:1"), ["10.0.0.1:1>8", "10.0.0.1:2>9", "[::1]:1>1"]);
        for (list, cause) in [
            ("80", "such as 8080:80"),
            ("53:53/udp", "only TCP"),
            ("0:80", "\"0\" is neither"),
            ("1-2:3", "differ in length"),
            ("localhost:1:1", "not an IP address"),
            ("1:1,127.0.0.1:1:2", "published twice"),
            ("1-65535:1-65535", "at most 256"),
        ] {
            assert!(format!("{:#}", parse(list).unwrap_err()).contains(cause), "{list}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_list_publishes_port_zero(list in "([0-9]{1,3}[-:,:]){0,5}[0-9]{1,2}.?") {
            prop_assert!(parse(&list).unwrap_or_default().iter().all(|it| it.port != 0 && it.host.port() != 0));
        }
    }
}
