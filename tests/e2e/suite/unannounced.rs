//! A filter that only the regular probe can find, on a cluster where nothing else changes.

use hostlane_e2e::*;

use crate::filters::{Block, Place, assert_obeyed};

const NO_FORWARDING: Block =
    ("sysctl -qw net.ipv4.conf.$link.forwarding=0", "sysctl -qw net.ipv4.conf.$link.forwarding=1");

#[test]
fn a_block_that_the_kernel_does_not_announce_stops_new_and_open_connections() {
    let test = Test::exclusive();
    assert_obeyed(&test, &test.pods([node_shell(0), node_shell(1)]), 0, Place::ServerNode, NO_FORWARDING);
}
