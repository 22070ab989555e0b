//! kubectl hostlane: which connections are fast, and why the others are not.

fn main() {}
