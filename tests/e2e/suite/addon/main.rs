//! hostlane on top of another plugin, the base. It needs a lab with `LAB_ADDON=true`, where `Path::Overlay` is the base.

mod base;
mod lifecycle;
#[path = "../policy/scenarios.rs"]
mod scenarios;
#[path = "../services.rs"]
mod services;
#[path = "../sockets/mod.rs"]
mod sockets;
#[path = "../policy/truth_table.rs"]
mod truth_table;

const fn scale(quick: usize, _long: usize) -> usize {
    quick
}
