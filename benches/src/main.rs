//! Benchmarks: the demo, the workloads and the hot paths.

fn main() {}
