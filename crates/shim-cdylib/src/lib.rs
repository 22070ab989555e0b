//! The preloaded library that swaps sockets at connect and accept.
//!
//! It runs inside other people's programs, so it keeps to what is safe in a signal handler, after `fork`
//! and before any constructor: no locks, threads or heap, and its own system calls, which leave `errno`
//! alone. Programs also close descriptors behind libc's back, so nothing remembered about a descriptor is
//! trusted until the socket's cookie confirms it. On any doubt a call goes to libc, and so to the overlay.

#![cfg_attr(panic = "abort", no_std)]
#![allow(unsafe_code)]

mod accept;
mod companion;
mod confinement;
mod connect;
mod hidden;
mod hints_file;
mod hooks;
mod imports;
mod launcher;
mod listener;
mod next;
mod node;
mod preload;
mod process;
#[cfg(panic = "abort")]
mod runtime;
mod socket;
mod spares;
mod sys;
mod table;
mod time;
mod watch;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        let errno = imports::errno();
        next::resolve();
        process::follow_forks();
        preload::hide_from_a_shell();
        imports::set_errno(errno);
    }
    construct
};
