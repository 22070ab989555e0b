//! Loading the guard, or replacing a running one without a moment in which sockets are unguarded.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use hostlane_kernel::host::GuardPaths;
use libbpf_rs::{Link, Object, ObjectBuilder, ProgramMut, ProgramType};

use super::{Guard, SLOT_PROGRAM, map_path, program_path};

pub const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guard.bpf.o"));

/// How much of the guard to load, from most to least.
#[derive(Clone, Copy, PartialEq)]
enum FeatureLevel {
    Whole,
    /// Before Linux 6.8, one hook serves both widths of `ioctl`.
    WithoutIoctl32,
    WithoutLsm,
}

/// Loads as much of the guard as this kernel takes, and keeps the contents of any maps pinned before.
pub fn load(paths: &GuardPaths) -> io::Result<Guard> {
    for directory in [map_path(&paths.pins, ""), program_path(&paths.pins, "")] {
        fs::create_dir_all(directory)?;
    }
    // The first attempts fail on many kernels, and that is no news.
    let printer = libbpf_rs::set_print(None);
    let with_lsm =
        install(paths, FeatureLevel::Whole).or_else(|_| install(paths, FeatureLevel::WithoutIoctl32));
    libbpf_rs::set_print(printer);
    with_lsm
        .or_else(|_| install(paths, FeatureLevel::WithoutLsm))
        .map_err(|error| io::Error::other(format!("loading the guard: {error:#}")))?;
    Guard::open(&paths.pins)
}

fn install(paths: &GuardPaths, level: FeatureLevel) -> libbpf_rs::Result<()> {
    let object = load_object(&paths.pins, level)?;
    for mut program in object.progs_mut().filter(|program| program.autoload()) {
        let name = program.name().to_string_lossy();
        let pin = program_path(&paths.pins, &name);
        if name == SLOT_PROGRAM {
            let draft = pin.with_file_name("draft");
            let _ = fs::remove_file(&draft);
            program.pin(&draft)?;
            fs::rename(draft, pin)?;
        } else {
            // Linux runs an LSM program for the caller's cgroup, and the others for the socket's.
            let cgroup =
                if program.prog_type() == ProgramType::Lsm { &paths.node_cgroup } else { &paths.cgroup };
            attach(&program, cgroup, &pin)?;
        }
    }
    Ok(())
}

fn load_object(pins: &Path, level: FeatureLevel) -> libbpf_rs::Result<Object> {
    let mut object = ObjectBuilder::default().open_memory(OBJECT)?;
    // The compiler's own sections, such as .rodata, belong to one load.
    for mut map in object.maps_mut().filter(|map| !map.name().as_encoded_bytes().contains(&b'.')) {
        map.set_pin_path(map_path(pins, &map.name().to_string_lossy()))?;
    }
    for mut program in object.progs_mut() {
        program.set_autoload(match level {
            FeatureLevel::Whole => true,
            FeatureLevel::WithoutIoctl32 => program.name() != "forbid_ioctl32",
            FeatureLevel::WithoutLsm => program.prog_type() != ProgramType::Lsm,
        });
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
