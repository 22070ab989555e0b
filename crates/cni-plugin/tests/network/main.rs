//! The CNI plugin and the router's overlay together, on the real kernel with no cluster.
//!
//! Each node and pod is a set of namespaces that ends with its test. Needs root, `ip`, `nft`, `iptables-nft`
//! and `ethtool`.

mod cluster;
mod encryption;
mod namespace;
mod overlay;
mod plugin;
mod policy;
mod probe;
mod router;
mod shortcut;
mod stock;
