//! A typed handle on a pinned eBPF map.

use std::ffi::{CString, c_void};
use std::io;
use std::marker::PhantomData;
use std::mem::size_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use libbpf_rs::libbpf_sys as sys;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Plain bytes with no padding, as the kernel copies them.
pub trait Record: FromBytes + IntoBytes + Immutable + Copy {}
impl<T: FromBytes + IntoBytes + Immutable + Copy> Record for T {}

pub struct Map<K, V> {
    descriptor: OwnedFd,
    types: PhantomData<fn(K) -> V>,
}

/// Opens a pinned map or program.
pub fn open_pinned(path: &Path) -> io::Result<OwnedFd> {
    let name = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: `name` is a C string, and a descriptor that the call returns is new, and so ours.
    let opened = unsafe { checked(sys::bpf_obj_get(name.as_ptr())).map(|raw| OwnedFd::from_raw_fd(raw)) };
    opened.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

impl<K: Record, V: Record> Map<K, V> {
    /// Fails unless the map's keys and values have the sizes of `K` and `V`. It must not be per-CPU.
    pub fn open(path: &Path) -> io::Result<Self> {
        let descriptor = open_pinned(path)?;
        let mut info = sys::bpf_map_info::default();
        let mut length = size_of::<sys::bpf_map_info>() as u32;
        // SAFETY: the kernel writes at most `length` bytes to `info`.
        checked(unsafe { sys::bpf_obj_get_info_by_fd(descriptor.as_raw_fd(), out(&mut info), &mut length) })?;
        if (info.key_size as usize, info.value_size as usize) != (size_of::<K>(), size_of::<V>()) {
            return Err(io::Error::other(format!(
                "{} has another layout than this version's",
                path.display()
            )));
        }
        Ok(Self { descriptor, types: PhantomData })
    }

    pub fn get(&self, key: &K) -> Option<V> {
        let mut value = V::new_zeroed();
        // SAFETY: `open` checked that the kernel reads a `K` and writes a `V`, for which any bytes are valid.
        let result = unsafe { sys::bpf_map_lookup_elem(self.raw(), given(key), out(&mut value)) };
        (result == 0).then_some(value)
    }

    pub fn insert(&self, key: &K, value: &V) -> io::Result<()> {
        // SAFETY: `open` checked that the kernel reads a `K` and a `V`.
        checked(unsafe { sys::bpf_map_update_elem(self.raw(), given(key), given(value), 0) }).map(drop)
    }

    /// A key that is absent is no error.
    pub fn remove(&self, key: &K) {
        // SAFETY: `open` checked that the kernel reads a `K`.
        unsafe { sys::bpf_map_delete_elem(self.raw(), given(key)) };
    }

    pub fn keys(&self) -> Vec<K> {
        let mut keys: Vec<K> = Vec::new();
        loop {
            let mut next = K::new_zeroed();
            let previous = keys.last().map_or(ptr::null(), given);
            // SAFETY: `open` checked the size of a key; null asks for the first.
            if unsafe { sys::bpf_map_get_next_key(self.raw(), previous, out(&mut next)) } != 0 {
                return keys;
            }
            keys.push(next);
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = (K, V)> {
        self.keys().into_iter().filter_map(|key| Some((key, self.get(&key)?)))
    }

    pub fn retain(&self, mut keep: impl FnMut(&K) -> bool) {
        self.keys().iter().filter(|key| !keep(key)).for_each(|key| self.remove(key));
    }

    fn raw(&self) -> i32 {
        self.descriptor.as_raw_fd()
    }
}

impl<K, V> AsFd for Map<K, V> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

fn given<T>(value: &T) -> *const c_void {
    ptr::from_ref(value).cast()
}

fn out<T>(value: &mut T) -> *mut c_void {
    ptr::from_mut(value).cast()
}

fn checked(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(result) }
}
