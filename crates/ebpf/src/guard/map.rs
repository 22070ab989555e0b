//! A typed handle on an eBPF map.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, OwnedFd};

use libbpf_rs::{MapCore, MapFlags, MapHandle, Object};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Plain bytes with no padding, as the kernel copies them.
pub trait Record: FromBytes + IntoBytes + Immutable + Copy {}
impl<T: FromBytes + IntoBytes + Immutable + Copy> Record for T {}

/// The kernel's map, or a simulation's stand-in.
pub trait Store: Send + Sync {
    fn get(&self, key: &[u8], value: &mut [u8]) -> bool;
    fn insert(&self, key: &[u8], value: &[u8]) -> io::Result<()>;
    fn remove(&self, key: &[u8]);
    fn list(&self) -> Vec<Vec<u8>>;
}

impl Store for MapHandle {
    fn get(&self, key: &[u8], value: &mut [u8]) -> bool {
        self.lookup_into(key, value, MapFlags::ANY).unwrap_or(false)
    }

    fn insert(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        self.update(key, value, MapFlags::ANY).map_err(io::Error::other)
    }

    fn remove(&self, key: &[u8]) {
        let _ = self.delete(key);
    }

    fn list(&self) -> Vec<Vec<u8>> {
        self.keys().collect()
    }
}

/// Opens a map by its name, and the sizes of its keys and values.
pub type Opener<'a> = &'a dyn Fn(&str, [usize; 2]) -> io::Result<Box<dyn Store>>;

pub(crate) fn handle_in(object: &Object, name: &str) -> io::Result<MapHandle> {
    let map = object.maps().find(|map| map.name() == name).ok_or(io::ErrorKind::NotFound)?;
    MapHandle::try_from(&map).map_err(io::Error::other)
}

pub(crate) fn opener_of(object: &Object) -> impl Fn(&str, [usize; 2]) -> io::Result<Box<dyn Store>> {
    |name, _| Ok(Box::new(handle_in(object, name)?))
}

pub(crate) fn program_in(object: &Object, name: &str) -> io::Result<OwnedFd> {
    object
        .progs()
        .find(|program| program.name() == name)
        .ok_or(io::ErrorKind::NotFound)?
        .as_fd()
        .try_clone_to_owned()
}

pub struct Map<K, V>(Box<dyn Store>, PhantomData<fn(K) -> V>);

impl<K: Record, V: Record> Map<K, V> {
    pub(crate) fn open(opener: Opener<'_>, name: &str) -> io::Result<Self> {
        Ok(Self(opener(name, [size_of::<K>(), size_of::<V>()])?, PhantomData))
    }

    pub fn get(&self, key: &K) -> Option<V> {
        let mut value = V::new_zeroed();
        self.0.get(key.as_bytes(), value.as_mut_bytes()).then_some(value)
    }

    pub fn insert(&self, key: &K, value: &V) -> io::Result<()> {
        self.0.insert(key.as_bytes(), value.as_bytes())
    }

    /// A key that is absent is no error.
    pub fn remove(&self, key: &K) {
        self.0.remove(key.as_bytes());
    }

    pub fn keys(&self) -> Vec<K> {
        self.0.list().iter().filter_map(|key| K::read_from_bytes(key).ok()).collect()
    }

    pub fn entries(&self) -> impl Iterator<Item = (K, V)> {
        self.keys().into_iter().filter_map(|key| Some((key, self.get(&key)?)))
    }

    pub fn clear(&self) {
        self.keys().iter().for_each(|key| self.remove(key));
    }
}
