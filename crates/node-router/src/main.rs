//! The per-node daemon: overlay, firewall, grants and injection.

fn main() {}
