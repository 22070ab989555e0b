//! The CNI plugin: wires a pod to the overlay and stages its shim.

fn main() {}
