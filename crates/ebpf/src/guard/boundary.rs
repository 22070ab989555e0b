//! Hanging the boundary's two programs on links, ahead of whatever else runs there.
//!
//! tcx runs before every filter, and needs no qdisc that another program could delete. Before Linux 6.6 there is
//! only the first place among the filters.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io, ptr};

use libbpf_rs::{ErrorKind, Link, Program, TC_INGRESS, TcHook, TcHookBuilder, libbpf_sys};

use super::program_path;

const PIN_PREFIX: &str = "boundary-";
const PRIORITY: u32 = 1;
const HANDLE: u32 = 0x686c;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// For each link on which other nodes' packets arrive.
    In,
    /// For the node's end of the lane's link.
    Out,
}

/// Attaches the program that was last loaded, or puts it in its predecessor's place.
pub fn attach(pins: &Path, way: Way, link: u32) -> libbpf_rs::Result<()> {
    let program = Program::fd_from_pinned_path(program_path(pins, way.program()))?;
    let pin = pin_of(pins, link);
    if pin.exists() {
        let mut attached = Link::open(&pin)?;
        // SAFETY: a null pointer stands for the default options.
        let code = unsafe {
            libbpf_sys::bpf_link_update(attached.as_fd().as_raw_fd(), program.as_raw_fd(), ptr::null())
        };
        // It fails if the link was deleted, and another now has its index.
        if code == 0 {
            return Ok(());
        }
        attached.unpin()?;
    }
    match attach_first(program.as_fd(), link) {
        Ok(attached) => pin_at(attached.as_fd(), &pin),
        Err(error) if error.kind() == ErrorKind::InvalidInput => {
            // Replacing it with itself would be announced as a change of filters.
            let mut filter = filter(program.as_fd(), link);
            if filter.query().ok() != Some(Program::id_from_fd(program.as_fd())?) {
                filter.create()?.attach()?;
            }
            Ok(())
        }
        Err(error) => Err(error),
    }
}

/// Takes the programs off every link but these.
pub fn retain(pins: &Path, links: &[u32]) -> io::Result<()> {
    for pin in fs::read_dir(program_path(pins, ""))? {
        let pin = pin?;
        let link = pin.file_name().to_str().and_then(|name| name.strip_prefix(PIN_PREFIX)?.parse().ok());
        if link.is_some_and(|link| !links.contains(&link)) {
            fs::remove_file(pin.path())?;
        }
    }
    Ok(())
}

/// For an uninstall: unlike an attachment by tcx, a filter does not go with the pins.
pub fn remove_filter(pins: &Path, link: u32) {
    if let Ok(program) = Program::fd_from_pinned_path(program_path(pins, Way::In.program())) {
        let _ = filter(program.as_fd(), link).detach();
    }
}

impl Way {
    fn program(self) -> &'static str {
        match self {
            Self::In => "way_in",
            Self::Out => "way_out",
        }
    }
}

fn pin_of(pins: &Path, link: u32) -> PathBuf {
    program_path(pins, &format!("{PIN_PREFIX}{link}"))
}

fn filter(program: BorrowedFd<'_>, link: u32) -> TcHook {
    TcHookBuilder::new(program)
        .ifindex(link as i32)
        .priority(PRIORITY)
        .handle(HANDLE)
        .replace(true)
        .hook(TC_INGRESS)
}

fn attach_first(program: BorrowedFd<'_>, link: u32) -> libbpf_rs::Result<OwnedFd> {
    let size = size_of::<libbpf_sys::bpf_link_create_opts>() as _;
    let options =
        libbpf_sys::bpf_link_create_opts { sz: size, flags: libbpf_sys::BPF_F_BEFORE, ..Default::default() };
    // SAFETY: the options outlive the call, which returns a descriptor that nothing else owns.
    unsafe {
        let hook = libbpf_sys::BPF_TCX_INGRESS;
        let descriptor =
            checked(libbpf_sys::bpf_link_create(program.as_raw_fd(), link as i32, hook, &options))?;
        Ok(OwnedFd::from_raw_fd(descriptor))
    }
}

fn pin_at(attached: BorrowedFd<'_>, pin: &Path) -> libbpf_rs::Result<()> {
    let pin = CString::new(pin.as_os_str().as_encoded_bytes()).map_err(io::Error::from)?;
    // SAFETY: the path outlives the call.
    checked(unsafe { libbpf_sys::bpf_obj_pin(attached.as_raw_fd(), pin.as_ptr()) }).map(drop)
}

pub(super) fn checked(code: i32) -> libbpf_rs::Result<i32> {
    if code < 0 { Err(libbpf_rs::Error::from_raw_os_error(-code)) } else { Ok(code) }
}
