//! Addresses and CIDRs in every spelling that the API server accepts, with the meaning that they have there.

use std::net::IpAddr;

use ipnet::IpNet;

/// An IPv4-mapped address is an IPv4 address.
pub fn address(text: &str) -> Option<IpAddr> {
    as_written(text).map(|address| address.to_canonical())
}

/// Host bits may be set, and mean nothing. A range within the IPv4-mapped addresses is one of IPv4.
pub fn prefix(text: &str) -> Option<IpNet> {
    let (network, length) = text.split_once('/')?;
    let written = IpNet::new(as_written(network)?, length.parse().ok()?).ok()?.trunc();
    let network = written.addr().to_canonical();
    let host_bits = written.max_prefix_len() - written.prefix_len();
    IpNet::new(network, IpNet::from(network).max_prefix_len() - host_bits).ok()
}

/// Any number may have leading zeros, which do not make it octal.
fn as_written(text: &str) -> Option<IpAddr> {
    let mut plain = String::new();
    for mut part in text.split_inclusive(['.', ':']) {
        while let Some(rest) = part.strip_prefix('0').filter(|rest| rest.starts_with(char::is_alphanumeric)) {
            part = rest;
        }
        plain += part;
    }
    plain.parse().ok()
}
