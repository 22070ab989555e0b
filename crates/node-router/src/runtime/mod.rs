//! Where pods come from: the CNI plugin, the container runtime, and the records that they leave on the node.

pub mod adoption;
pub mod cni;
pub mod nri;
pub mod records;
pub mod repair;
