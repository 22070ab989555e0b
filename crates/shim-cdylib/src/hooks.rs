//! The exported functions. None of them carries data or waits for events.
//!
//! Each has the contract of its namesake in libc, and takes its arguments as machine words.

use core::ffi::{c_char, c_int, c_long, c_uint};

use crate::next::{self, Call, Outcome};
use crate::sys::{self, Fd};
use crate::watch::Change;
use crate::{accept, confinement, connect, listener, preload, socket};

macro_rules! hooks {
    ($($name:ident($($argument:ident),*) = $next:ident, $number:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: usize),*) -> c_int {
            // SAFETY: these are the program's arguments to this very function.
            let call = unsafe { Call::new(Some(&next::$next), libc::$number, [$($argument),*]) };
            call.finish(handler(libc::$number).map_or(Outcome::Pass, |handle| handle(&call)))
        }
    )*};
}

hooks! {
    socket(domain, kind, protocol) = SOCKET, SYS_socket;
    setsockopt(fd, level, name, value, length) = SETSOCKOPT, SYS_setsockopt;
    connect(fd, address, length) = CONNECT, SYS_connect;
    listen(fd, backlog) = LISTEN, SYS_listen;
    shutdown(fd, how) = SHUTDOWN, SYS_shutdown;
    accept(fd, address, length) = ACCEPT, SYS_accept;
    accept4(fd, address, length, flags) = ACCEPT4, SYS_accept4;
    epoll_ctl(epoll, operation, fd, event) = EPOLL_CTL, SYS_epoll_ctl;
    close(fd) = CLOSE, SYS_close;
    close_range(first, last, flags) = CLOSE_RANGE, SYS_close_range;
    dup(fd) = DUP, SYS_dup;
    dup3(fd, target, flags) = DUP3, SYS_dup3;
    fcntl(fd, command, argument) = FCNTL, SYS_fcntl;
    fcntl64(fd, command, argument) = FCNTL64, SYS_fcntl;
    prctl(option, a, b, c, d) = PRCTL, SYS_prctl;
    execve(path, arguments, environment) = EXECVE, SYS_execve;
    chroot(path) = CHROOT, SYS_chroot;
}

#[inline(always)]
fn handler(number: c_long) -> Option<fn(&Call) -> Outcome> {
    Some(match number {
        libc::SYS_execve => preload::on_execve,
        libc::SYS_chroot => preload::on_chroot,
        _ if confinement::holds() => return None,
        libc::SYS_socket => socket::create,
        libc::SYS_setsockopt => on_setsockopt,
        libc::SYS_connect => connect::connect,
        libc::SYS_listen => listener::listen,
        libc::SYS_shutdown => on_shutdown,
        libc::SYS_accept | libc::SYS_accept4 => accept::accept,
        libc::SYS_epoll_ctl => on_epoll_ctl,
        libc::SYS_close => on_close,
        libc::SYS_close_range => on_close_range,
        libc::SYS_dup => on_dup,
        libc::SYS_dup3 => on_dup_over,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_dup2 => on_dup_over,
        libc::SYS_fcntl => on_fcntl,
        libc::SYS_prctl => confinement::on_prctl,
        libc::SYS_seccomp => confinement::on_seccomp,
        _ => return None,
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    // SAFETY: these are the program's arguments to this system call.
    unsafe {
        match (handler(number), next::SYSCALL.function()) {
            (Some(handle), _) => {
                let call = Call::new(None, number, [a, b, c, d, e, f]);
                call.finish(handle(&call)).into()
            }
            (None, Some(function)) => function(number as usize, a, b, c, d, e, f),
            (None, None) => sys::call(number, [a, b, c, d, e, f])
                .map_or_else(|errno| next::fail(errno).into(), |value| value as c_long),
        }
    }
}

/// aarch64 has no such system call, so the fallback is `dup3`, or a mere check of the descriptor.
#[unsafe(no_mangle)]
unsafe extern "C" fn dup2(fd: c_int, target: c_int) -> c_int {
    if fd == target && next::DUP2.function().is_none() {
        return Fd(fd).fcntl(libc::F_GETFD, 0).map_or_else(next::fail, |_| fd);
    }
    // SAFETY: no argument is a pointer.
    let call = unsafe { Call::new(Some(&next::DUP2), libc::SYS_dup3, [fd as usize, target as usize]) };
    call.finish(on_dup_over(&call))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn closefrom(first: c_int) {
    let first = first.max(0);
    listener::release_range(first as c_uint, c_uint::MAX);
    // SAFETY: no argument is a pointer.
    unsafe {
        if let Some(function) = next::CLOSEFROM.function() {
            function(first as usize, 0, 0, 0, 0, 0, 0);
        } else if sys::call(libc::SYS_close_range, [first as usize, c_uint::MAX as usize]).is_err() {
            (first..sys::descriptor_limit()).for_each(|fd| Fd(fd).close());
        }
    }
}

/// AddressSanitizer refuses to start behind a preloaded library, lest that replace `malloc`. The shim does not.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

fn on_setsockopt(call: &Call) -> Outcome {
    let result = call.run();
    if result.is_ok() {
        socket::note_option(call.fd(0), call.int(1), call.int(2));
        if socket::may_listen(call.fd(0)) {
            listener::copy_option(call);
        }
    }
    result.into()
}

fn on_shutdown(call: &Call) -> Outcome {
    // On a socket that never connected the call fails, and yet takes effect.
    socket::keep_on_overlay(call.fd(0));
    listener::shutdown(call)
}

fn on_epoll_ctl(call: &Call) -> Outcome {
    let result = call.run();
    if result.is_ok() {
        // SAFETY: the kernel has just accepted these arguments.
        let change = unsafe { Change::of(call) };
        socket::note_watch(call.fd(2), change);
        if socket::may_listen(call.fd(2)) {
            listener::note_watch(call.fd(2), change);
        }
    }
    result.into()
}

fn release(fd: Fd) {
    socket::forget(fd);
    listener::release(fd);
}

fn on_close(call: &Call) -> Outcome {
    release(call.fd(0));
    Outcome::Pass
}

fn on_close_range(call: &Call) -> Outcome {
    if call.int(2) as c_uint & !libc::CLOSE_RANGE_UNSHARE == 0 {
        listener::release_range(call.int(0) as c_uint, call.int(1) as c_uint);
    }
    Outcome::Pass
}

fn on_dup(call: &Call) -> Outcome {
    socket::keep_on_overlay(call.fd(0));
    Outcome::Pass
}

fn on_dup_over(call: &Call) -> Outcome {
    if call.fd(0) == call.fd(1) {
        return Outcome::Pass;
    }
    release(call.fd(1));
    on_dup(call)
}

fn on_fcntl(call: &Call) -> Outcome {
    // Anything else makes a copy of the descriptor, or leaves state that a swap would lose.
    if !matches!(call.int(1), libc::F_GETFD | libc::F_SETFD | libc::F_GETFL | libc::F_SETFL) {
        socket::keep_on_overlay(call.fd(0));
    }
    Outcome::Pass
}
