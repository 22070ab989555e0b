//! What code inside a pod and its node agree on, and the rules that the shim and the keeper both swap by.
//!
//! A running pod keeps the shim that it started with, so nothing here may change its meaning.

#![cfg_attr(not(test), no_std)]

pub mod address;
pub mod connect;
pub mod grpc;
pub mod hints;
pub mod keeper;
pub mod options;

pub mod pod {
    include!(concat!(env!("OUT_DIR"), "/hostlane.v1.pod.rs"));
}

/// Where a pod's staged directory appears in its containers: at the root, which no volume can cover.
pub const POD_DIR: &str = "/.hostlane";

/// In that directory: the router's gRPC socket.
pub const ROUTER_SOCKET: &str = "router.sock";
/// In that directory: the keeper's socket, which speaks [`keeper`].
pub const KEEPER_SOCKET: &str = "keeper.sock";
/// In that directory: the [`hints`] hints file.
pub const HINTS_FILE: &str = "hints.v1";

/// In a container. It has a mount of its own, which outlives an uninstall, or the loader would complain of it.
pub const SHIM_PATH: &str = "/.hostlane.so";

/// The `SO_MARK` of a doorbell, which the connection that the program accepts inherits.
pub const DOORBELL_MARK: u32 = 0x686c_6462;

/// As the sixth argument of a system call that has none, it lets the call pass the launcher's filter.
pub const UNTRAPPED: u32 = 0x686c_756e;
