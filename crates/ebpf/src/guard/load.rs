//! Loading the guard, or replacing a running one without a moment in which sockets are unguarded.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use hostlane_kernel::host::GuardPaths;
use libbpf_rs::{Link, Object, ObjectBuilder, OpenObject, ProgramMut, ProgramType, libbpf_sys};

use super::boundary::checked;
use super::{Guard, map_path, program_path};

pub const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guard.bpf.o"));

/// Keeps the contents of any maps pinned before.
pub fn load(paths: &GuardPaths) -> io::Result<Guard> {
    install(paths).map_err(|error| io::Error::other(format!("loading the guard: {error:#}")))?;
    Guard::open(&paths.pins)
}

/// Leaves the guard on every host socket that exists, for as long as it does, with nothing granted. A program
/// that is attached without a link outlives its pins, and even its cgroup.
#[allow(unsafe_code)]
pub fn seal(paths: &GuardPaths) -> libbpf_rs::Result<()> {
    let (object, cgroup) = (load_object(&paths.pins)?, File::open(&paths.cgroup)?);
    let guard = Guard::open(&paths.pins)?;
    guard.pods.clear();
    guard.tickets.clear();
    for program in object.progs().filter(|program| hangs_on_cgroup(program.prog_type())) {
        let (descriptor, hook) = (program.as_fd().as_raw_fd(), program.attach_type() as u32);
        // SAFETY: the call takes only numbers.
        checked(unsafe {
            libbpf_sys::bpf_prog_attach(descriptor, cgroup.as_raw_fd(), hook, libbpf_sys::BPF_F_ALLOW_MULTI)
        })?;
    }
    Ok(())
}

fn install(paths: &GuardPaths) -> libbpf_rs::Result<()> {
    let (object, draft) = (load_object(&paths.pins)?, program_path(&paths.pins, "draft"));
    for mut program in object.progs_mut() {
        let pin = program_path(&paths.pins, &program.name().to_string_lossy());
        if hangs_on_cgroup(program.prog_type()) {
            attach(&program, &paths.cgroup, &pin)?;
        } else {
            let _ = fs::remove_file(&draft);
            program.pin(&draft)?;
            fs::rename(&draft, pin)?;
        }
    }
    Ok(())
}

fn hangs_on_cgroup(kind: ProgramType) -> bool {
    ![ProgramType::SkReuseport, ProgramType::SchedCls].contains(&kind)
}

fn load_object(pins: &Path) -> libbpf_rs::Result<Object> {
    for directory in [map_path(pins, ""), program_path(pins, "")] {
        fs::create_dir_all(directory)?;
    }
    let mut object = ObjectBuilder::default().open_memory(OBJECT)?;
    // The compiler's own sections, such as .rodata, belong to one load.
    for mut map in object.maps_mut().filter(|map| !map.name().as_encoded_bytes().contains(&b'.')) {
        map.set_pin_path(map_path(pins, &map.name().to_string_lossy()))?;
    }
    object.load()
}

pub(crate) fn attach(program: &ProgramMut<'_>, cgroup: &Path, pin: &Path) -> libbpf_rs::Result<()> {
    if pin.exists() {
        let mut link = Link::open(pin)?;
        // This fails if the cgroup was removed, which left the link attached to nothing.
        if link.update_prog(program).is_ok() {
            return Ok(());
        }
        link.unpin()?;
    }
    program.attach_cgroup(File::open(cgroup)?.as_raw_fd())?.pin(pin)
}

/// Opens an object that declares all of the guard's maps. It gets the `shared` ones, makes its `own`, and has no others.
pub(crate) fn beside_guard(
    object: &[u8],
    pins: &Path,
    shared: &[&str],
    own: &[&str],
) -> libbpf_rs::Result<OpenObject> {
    let mut object = ObjectBuilder::default().open_memory(object)?;
    for mut map in object.maps_mut() {
        let name = map.name().to_string_lossy().into_owned();
        if shared.contains(&&*name) {
            map.set_pin_path(map_path(pins, &name))?;
        } else if !name.contains('.') {
            map.set_autocreate(own.contains(&&*name))?;
        }
    }
    Ok(object)
}

/// For as long as the links are kept.
pub(crate) fn attach_all(object: &Object, cgroup: &Path) -> libbpf_rs::Result<Vec<Link>> {
    let cgroup = File::open(cgroup)?;
    object.progs_mut().map(|program| program.attach_cgroup(cgroup.as_raw_fd())).collect()
}
