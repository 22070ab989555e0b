//! What compiled Rust expects of a runtime, in a library that links none.

use core::alloc::{GlobalAlloc, Layout};
use core::arch::global_asm;
use core::ptr;

use crate::sys;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {
        // SAFETY: exiting touches no memory.
        let _ = unsafe { sys::call(libc::SYS_exit_group, [128 + libc::SIGABRT as usize]) };
    }
}

/// Serves only prost's description of a malformed reply.
struct Pages;

#[global_allocator]
static ALLOCATOR: Pages = Pages;

// SAFETY: each block is a mapping of its own, aligned to a page.
unsafe impl GlobalAlloc for Pages {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        sys::map_zeroed(layout.size()).unwrap_or(ptr::null_mut())
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller is done with the block.
        unsafe { sys::unmap(block, layout.size()) }
    }
}

// Volatile accesses keep the compiler from turning these loops into calls to themselves.

unsafe extern "C" fn copy(to: *mut u8, from: *const u8, length: usize) -> *mut u8 {
    for step in 0..length {
        let index = if to.addr() <= from.addr() { step } else { length - 1 - step };
        // SAFETY: as for memmove.
        unsafe { to.add(index).write_volatile(from.add(index).read_volatile()) }
    }
    to
}

unsafe extern "C" fn fill(to: *mut u8, byte: i32, length: usize) -> *mut u8 {
    for index in 0..length {
        // SAFETY: as for memset.
        unsafe { to.add(index).write_volatile(byte as u8) }
    }
    to
}

unsafe extern "C" fn compare(left: *const u8, right: *const u8, length: usize) -> i32 {
    // SAFETY: as for memcmp.
    let byte = |side: *const u8, index| i32::from(unsafe { side.add(index).read_volatile() });
    (0..length).map(|index| byte(left, index) - byte(right, index)).find(|&order| order != 0).unwrap_or(0)
}

unsafe extern "C" fn length(text: *const u8) -> usize {
    // SAFETY: as for strlen.
    (0..).take_while(|index| unsafe { text.add(*index).read_volatile() } != 0).count()
}

/// Defines a symbol for this library alone: `no_mangle` would replace the program's.
macro_rules! private_symbols {
    ($($name:literal = $function:ident,)*) => {$(
        global_asm!(
            concat!(".globl ", $name),
            concat!(".hidden ", $name),
            concat!(".set ", $name, ", {}"),
            sym $function,
        );
    )*};
}

private_symbols! {
    "memcpy" = copy,
    "memmove" = copy,
    "memset" = fill,
    "memcmp" = compare,
    "bcmp" = compare,
    "strlen" = length,
}

/// The atomics on aarch64 ask libc which instructions they may use. The answer "none" suits every CPU.
#[cfg(target_arch = "aarch64")]
extern "C" fn no_capabilities(_: usize) -> usize {
    0
}

#[cfg(target_arch = "aarch64")]
private_symbols! {
    "getauxval" = no_capabilities,
}
