//! The plugin's answers. An error would fail the container, so a request that it cannot use changes nothing.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use hostlane_model::paths::{LAUNCHER_FILE, SHIM_FILE};
use hostlane_wire::{POD_DIR, SHIM_PATH};
use prost::Message;

use super::api::{
    Adjustment, ConfigureResponse, Container, ContainerState, CreateContainerRequest,
    CreateContainerResponse, Event, FileMode, LinuxAdjustment, LinuxDevice, LinuxResources, Mount,
    PodSandbox, Rlimit, StateChangeEvent, StopPodSandboxRequest, SynchronizeRequest, SynchronizeResponse,
    Variable,
};
use super::{Injection, Injector};
use crate::rdma::{Access, DeviceFile};

const PRELOAD: &str = "LD_PRELOAD";

#[derive(Default)]
pub struct Answer {
    /// Empty bytes are a valid reply to every method.
    pub payload: Vec<u8>,
    /// The runtime has listed its last container, and will now offer new ones.
    pub synchronized: bool,
}

pub fn answer(injector: &dyn Injector, method: &str, payload: &[u8]) -> Answer {
    try_answer(injector, method, payload).unwrap_or_else(|error| {
        tracing::warn!(method, %error, "ignoring an NRI request that cannot be decoded");
        Answer::default()
    })
}

fn try_answer(injector: &dyn Injector, method: &str, payload: &[u8]) -> Result<Answer, prost::DecodeError> {
    let (mut answer, adoption) = (Answer::default(), injector.adoption());
    let stop =
        |pod: Option<PodSandbox>| adoption.zip(pod).map_or((), |(adoption, pod)| adoption.remove(&pod));
    match method {
        "Configure" => {
            let events = [Event::CreateContainer].into_iter().chain(adoption.map(|_| Event::StopPodSandbox));
            let events = events.map(|event| 1 << (event as i32 - 1)).sum();
            answer.payload = ConfigureResponse { events }.encode_to_vec();
        }
        "Synchronize" => {
            let SynchronizeRequest { pods, containers, more } = Message::decode(payload)?;
            if let Some(adoption) = adoption {
                pods.iter().for_each(|pod| adoption.add(pod));
                adoption.sweep();
            }
            containers.iter().for_each(|container| report_existing(injector, container));
            answer = Answer { payload: SynchronizeResponse { more }.encode_to_vec(), synchronized: !more };
        }
        "CreateContainer" => {
            let CreateContainerRequest { pod, container } = Message::decode(payload)?;
            if let Some((adoption, pod)) = adoption.zip(pod) {
                adoption.add(&pod);
                adoption.await_pod(&pod);
            }
            let adjustment = container.and_then(|container| create(injector, &container));
            answer.payload = CreateContainerResponse { adjustment }.encode_to_vec();
        }
        "StopPodSandbox" => stop(StopPodSandboxRequest::decode(payload)?.pod),
        "StateChange" => {
            let change = StateChangeEvent::decode(payload)?;
            stop(change.pod.filter(|_| change.event == Event::StopPodSandbox as i32));
        }
        _ => {}
    }
    Ok(answer)
}

fn report_existing(injector: &dyn Injector, container: &Container) {
    if container.state() != ContainerState::Stopped {
        let injected = container.mounts.iter().any(|mount| mount.destination == POD_DIR.as_bytes())
            && preloaded(container).any(|library| library.starts_with(POD_DIR.as_bytes()));
        injector.observed(&container.sandbox_id, &container.name, injected);
    }
}

fn create(injector: &dyn Injector, container: &Container) -> Option<Adjustment> {
    let adjustment =
        injector.injection(&container.sandbox_id).and_then(|Injection { directory, launcher }| {
            let args = if launcher { launch(container, &directory) } else { Vec::new() };
            Some(Adjustment { args, ..inject(container, &directory)? })
        });
    injector.observed(&container.sandbox_id, &container.name, adjustment.is_some());
    match injector.rdma(&container.sandbox_id) {
        Some(access) => Some(with_rdma(access, adjustment.unwrap_or_default())),
        None => adjustment,
    }
}

fn with_rdma(Access { files, quota, locked_bytes }: Access, adjustment: Adjustment) -> Adjustment {
    let device = |DeviceFile { path, number }| LinuxDevice {
        path,
        r#type: "c".into(),
        major: libc::major(number).into(),
        minor: libc::minor(number).into(),
        file_mode: Some(FileMode { value: 0o666 }),
    };
    let resources = Some(LinuxResources { unified: [("rdma.max".into(), quota)].into() });
    Adjustment {
        linux: Some(LinuxAdjustment { devices: files.map(device).into(), resources }),
        rlimits: vec![Rlimit { r#type: "RLIMIT_MEMLOCK".into(), hard: locked_bytes, soft: locked_bytes }],
        ..adjustment
    }
}

fn inject(container: &Container, directory: &Path) -> Option<Adjustment> {
    // The runtime fails a container whose mount has no source, or collides with a volume.
    let collides =
        |mount: &Mount| Path::new(std::ffi::OsStr::from_bytes(&mount.destination)).starts_with(POD_DIR);
    if container.mounts.iter().any(collides) || !directory.join(SHIM_FILE).is_file() {
        return None;
    }
    let mount = |(source, destination): (&Path, &str)| Mount {
        destination: destination.into(),
        r#type: "bind".into(),
        source: source.as_os_str().as_bytes().into(),
        options: ["bind", "ro", "nosuid", "nodev", "rprivate"].map(Vec::from).into(),
    };
    let mounts = [(directory, POD_DIR), (&directory.join(SHIM_FILE), SHIM_PATH)].map(mount).into();
    // The shim goes last: sanitizers insist on being first, and a library that redirects a connect
    // should do so before the shim sees it.
    let value = match preload(container) {
        existing if preloaded(container).any(|library| library == SHIM_PATH.as_bytes()) => existing.into(),
        [] => SHIM_PATH.into(),
        existing => [existing, b":", SHIM_PATH.as_bytes()].concat(),
    };
    let withdrawal = Variable { name: format!("-{PRELOAD}"), value: Vec::new() };
    let env = vec![withdrawal, Variable { name: PRELOAD.into(), value }];
    Some(Adjustment { mounts, env, ..Adjustment::default() })
}

/// The container's command behind the launcher, or nothing to leave it alone.
fn launch(container: &Container, directory: &Path) -> Vec<Vec<u8>> {
    if container.args.is_empty() || !directory.join(LAUNCHER_FILE).is_file() {
        return Vec::new();
    }
    [&[Vec::new(), format!("{POD_DIR}/{LAUNCHER_FILE}").into()], &container.args[..]].concat()
}

fn preload(container: &Container) -> &[u8] {
    let mut values =
        container.env.iter().filter_map(|entry| entry.strip_prefix(PRELOAD.as_bytes())?.strip_prefix(b"="));
    values.next_back().unwrap_or_default()
}

fn preloaded(container: &Container) -> impl Iterator<Item = &[u8]> {
    preload(container).split(|byte| b": ".contains(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn staged() -> tempfile::TempDir {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join(SHIM_FILE), "").unwrap();
        directory
    }

    fn preload_after_injection(env: &[&str]) -> String {
        let container =
            Container { env: env.iter().map(|&entry| entry.into()).collect(), ..Default::default() };
        let variable = inject(&container, staged().path()).unwrap().env.pop().unwrap();
        String::from_utf8(variable.value).unwrap()
    }

    #[test]
    fn the_shim_follows_what_the_container_already_preloads() {
        let shim = SHIM_PATH;
        assert_eq!(preload_after_injection(&["LD_PRELOAD_X=a.so", "LD_PRELOAD="]), shim);
        assert_eq!(preload_after_injection(&["LD_PRELOAD=a.so b.so"]), format!("a.so b.so:{shim}"));
        assert_eq!(preload_after_injection(&[&format!("LD_PRELOAD={shim} a.so")]), format!("{shim} a.so"));
    }

    #[test]
    fn a_mount_that_would_fail_the_container_is_not_made() {
        let volume = Mount { destination: format!("{POD_DIR}/data").into(), ..Default::default() };
        assert_eq!(inject(&Container { mounts: vec![volume], ..Default::default() }, staged().path()), None);
        assert_eq!(inject(&Container::default(), &staged().path().join("gone")), None);
    }
}
