//! Keeping the shim out of `LD_PRELOAD` where it would be noticed.
//!
//! Entrypoint scripts preload a library only if the variable is unset. So a shell does not see the shim there,
//! and it is put back for each program that the shell runs. In a chroot the loader could not find it.

use core::ffi::{CStr, c_char};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicPtr};
use core::{ptr, slice};

use crate::imports::LIBC;
use crate::next::{Call, Outcome};
use crate::sys;

const NAME: &[u8] = b"LD_PRELOAD=";
const SHIM: &[u8] = hostlane_wire::SHIM_PATH.as_bytes();
/// Each has one thread, and runs programs with `execve` alone.
const SHELLS: [&CStr; 6] = [c"sh", c"bash", c"dash", c"ash", c"ksh", c"zsh"];

type Entry = *mut c_char;

/// The environment of the program that is about to run.
struct Draft {
    entries: [Entry; 1 << 16],
    preload: [u8; 1 << 16],
}

static IS_HIDDEN: AtomicBool = AtomicBool::new(false);
/// Kept, because what a child of `vfork` maps stays in its parent.
static DRAFT: AtomicPtr<Draft> = AtomicPtr::new(ptr::null_mut());

pub fn hide_from_a_shell() {
    // SAFETY: libc has set it to a C string.
    let name = LIBC.program_invocation_short_name.map(|name| unsafe { CStr::from_ptr(name.read()) });
    IS_HIDDEN.store(name.is_some_and(|name| SHELLS.contains(&name)) && remove().is_some(), Relaxed);
}

pub fn on_chroot(call: &Call) -> Outcome {
    let result = call.run();
    if result.is_ok() {
        remove();
        IS_HIDDEN.store(false, Relaxed);
    }
    result.into()
}

pub fn on_execve(call: &Call) -> Outcome {
    let given = ptr::with_exposed_provenance_mut(call.arguments[2]);
    // SAFETY: the shell passes an environment.
    let Some(draft) = IS_HIDDEN.load(Relaxed).then(|| with_shim(unsafe { entries(given) })).flatten() else {
        return Outcome::Pass;
    };
    let mut call = *call;
    call.arguments[2] = sys::input(draft);
    call.run().into()
}

/// Undoes what the router did to the variable. Not by `unsetenv`, which bash replaces with its own.
fn remove() -> Option<()> {
    // SAFETY: this is the process's environment.
    let entries = unsafe { entries(LIBC.environ?.read()) };
    let (index, value) = find(entries)?;
    match value.strip_suffix(SHIM)? {
        [] => {
            entries.copy_within(index + 1.., index);
            *entries.last_mut()? = ptr::null_mut();
        }
        // SAFETY: the colon is within the entry.
        [own @ .., b':'] => unsafe { entries.get(index)?.add(NAME.len() + own.len()).write(0) },
        _ => return None,
    }
    Some(())
}

/// `None` if the script has emptied the variable, or named the shim itself.
fn with_shim(given: &[Entry]) -> Option<&'static [Entry]> {
    let found = find(given);
    let own = found.map(|(_, value)| value);
    if own.is_some_and(|own| own.is_empty() || own.windows(SHIM.len()).any(|part| part == SHIM)) {
        return None;
    }
    if DRAFT.load(Relaxed).is_null() {
        DRAFT.store(sys::map_zeroed(size_of::<Draft>()).ok()?.cast(), Relaxed);
    }
    // SAFETY: zeroes are a draft, and the only thread is here.
    let Draft { entries, preload } = unsafe { DRAFT.load(Relaxed).as_mut() }?;
    let mut room = preload.iter_mut();
    for byte in [NAME, own.unwrap_or_default(), own.map_or(b"", |_| b":"), SHIM, b"\0"].into_iter().flatten()
    {
        *room.next()? = *byte;
    }
    let others = given.iter().enumerate().filter(|(index, _)| found.is_none_or(|(at, _)| at != *index));
    let mut room = entries.iter_mut();
    for entry in others.map(|(_, entry)| *entry).chain([preload.as_mut_ptr().cast(), ptr::null_mut()]) {
        *room.next()? = entry;
    }
    Some(entries)
}

fn find(entries: &[Entry]) -> Option<(usize, &'static [u8])> {
    // SAFETY: each entry is a C string, which outlives the hook.
    let value = |entry: &Entry| unsafe { CStr::from_ptr(*entry) }.to_bytes().strip_prefix(NAME);
    entries.iter().enumerate().find_map(|(index, entry)| Some((index, value(entry)?)))
}

/// # Safety
/// It is null, or a list of C strings that ends with a null pointer.
unsafe fn entries(first: *mut Entry) -> &'static mut [Entry] {
    if first.is_null() {
        return &mut [];
    }
    // SAFETY: promised by the caller.
    unsafe {
        slice::from_raw_parts_mut(first, (0..).take_while(|at| !first.add(*at).read().is_null()).count())
    }
}
