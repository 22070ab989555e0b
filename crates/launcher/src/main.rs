//! Runs a container's command under the filter that brings Go and static programs onto the lane.
//!
//! A filter cannot be taken off, and one that nobody answers breaks every `connect`. But it binds only the
//! thread that installs it. So a second thread stands by, and runs the command if the keeper does not take
//! the filter: either way the process keeps its ID.

// Rust's own start-up would leave SIGPIPE ignored, and open any standard stream that is closed.
#![no_main]
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use hostlane_kernel::pod_sockets::Router;
use hostlane_kernel::seccomp::Filter;
use hostlane_wire::pod::{InterceptReply, InterceptRequest};
use hostlane_wire::{POD_DIR, grpc};

const TIMEOUT: Duration = Duration::from_secs(2);

/// The command's words, and a null pointer.
#[derive(Clone, Copy)]
struct Command(*const *const c_char);

// SAFETY: nothing changes or frees a process's arguments.
unsafe impl Send for Command {}

#[unsafe(no_mangle)]
extern "C" fn main(count: c_int, arguments: *const *const c_char) -> c_int {
    if count < 2 {
        eprintln!("usage: hostlane-launch PROGRAM [ARGUMENT...]");
        return 2;
    }
    let command = Command(arguments.wrapping_add(1));
    // First, because the filter would trap this connect.
    let Ok(router) = Router::connect(Path::new(POD_DIR), TIMEOUT) else { command.run() };
    let (summon, summoned) = mpsc::channel::<()>();
    let standby = thread::Builder::new().spawn(move || summoned.recv().map(|()| command.run()));

    let filter = standby.and_then(|_| Filter::install());
    let errno = filter.as_ref().err().and_then(io::Error::raw_os_error).unwrap_or(0);
    let reply =
        router.call(grpc::INTERCEPT, &InterceptRequest { errno }, filter.as_ref().ok().map(AsFd::as_fd));
    if matches!(reply, Some((InterceptReply { supervised: true }, _))) || summon.send(()).is_err() {
        command.run()
    }
    loop {
        thread::park();
    }
}

impl Command {
    /// Fails as a shell would.
    fn run(self) -> ! {
        // SAFETY: the list has at least one C string, and ends with a null pointer.
        let program = unsafe {
            libc::execvp(*self.0, self.0);
            CStr::from_ptr(*self.0)
        };
        let error = io::Error::last_os_error();
        eprintln!("hostlane-launch: cannot run {program:?}: {error}");
        std::process::exit(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    }
}
