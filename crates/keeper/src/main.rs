//! Creates host sockets, and holds those that must outlive the router.

fn main() {}
