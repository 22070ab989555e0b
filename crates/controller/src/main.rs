//! Watches the cluster and streams each router what its node needs.

fn main() {}
