//! A program that does with its host sockets what no shim would.

use hostlane_e2e::*;

pub static HOSTILE: Module =
    Module { name: "hostile", source: include_str!("hostile.py"), imports: &[&ECHO] };
