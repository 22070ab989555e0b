//! The kernel calls that hostlane's programs share.

#![allow(unsafe_code)]

pub mod diag;
pub mod host;
pub mod legacy_iptables;
pub mod mapped;
pub mod netlink;
pub mod netns;
pub mod passing;
pub mod pod_sockets;
pub mod program;
pub mod rdma_cm;
pub mod seccomp;
pub mod socket;
pub mod verbs;
