//! Fuzz targets for what pods, runtimes and routers send. A panic, a hang or a leak of memory is a finding.

mod endpoint;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use hostlane_cni::call::{self, Call};
use hostlane_router::runtime::nri::framing::{self, Decoder, Frame};
use hostlane_router::runtime::nri::{Injection, Injector, api, plugin};
use hostlane_wire::grpc::{Progress, Reply};
use hostlane_wire::pod::{DialReply, ListenReply};
use prost::Message;

pub struct Target {
    pub name: &'static str,
    /// Returns whether the input was understood.
    pub run: fn(&[u8]) -> bool,
    /// Inputs that are.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub static TARGETS: [Target; 4] = [
    Target { name: "pod-endpoint", run: endpoint::run, seeds: endpoint::requests },
    Target { name: "shim-reply", run: shim_reply, seeds: endpoint::replies },
    Target { name: "nri", run: nri, seeds: nri_seeds },
    Target { name: "cni", run: cni, seeds: cni_seeds },
];

fn shim_reply(input: &[u8]) -> bool {
    let read = |step| {
        let mut reply = Reply::default();
        input.chunks(step).find_map(|part| match reply.feed(part) {
            Progress::Incomplete => None,
            Progress::Complete(message) => {
                Some(DialReply::decode(message).ok().zip(ListenReply::decode(message).ok()))
            }
            Progress::Failed => Some(None),
        })
    };
    assert_eq!(read(1), read(256));
    read(7).flatten().is_some()
}

struct Staged;

impl Injector for Staged {
    fn injection(&self, sandbox: &str) -> Option<Injection> {
        Some(Injection {
            directory: endpoint::DIRECTORY.path().into(),
            launcher: sandbox.len().is_multiple_of(2),
        })
    }

    fn observed(&self, _: &str, _: &str, _: bool) {}
}

fn nri(input: &[u8]) -> bool {
    let mut decoder = Decoder::default();
    let frames = input.chunks(61).map_while(|part| decoder.feed(part).ok()).flatten();
    let requests = frames.filter_map(|frame| api::Request::decode(&*frame.payload).ok());
    let answers = requests.map(|request| plugin::answer(&Staged, &request.method, &request.payload));
    answers.filter(|answer| !answer.payload.is_empty()).count() > 0
}

fn nri_seeds() -> Vec<Vec<u8>> {
    let container = api::Container {
        args: vec!["nginx".into()],
        env: vec!["LD_PRELOAD=a.so".into()],
        mounts: vec![api::Mount { destination: "/data".into(), ..Default::default() }],
        ..Default::default()
    };
    let calls = [
        (
            "Synchronize",
            api::SynchronizeRequest { pods: Vec::new(), containers: vec![container.clone()], more: true }
                .encode_to_vec(),
        ),
        (
            "CreateContainer",
            api::CreateContainerRequest { pod: None, container: Some(container) }.encode_to_vec(),
        ),
        ("Configure", Vec::new()),
    ];
    let frame = |(method, payload): (&str, _)| {
        let payload = api::Request { service: String::new(), method: method.into(), payload }.encode_to_vec();
        Frame { channel: framing::PLUGIN_CHANNEL, call: 1, kind: framing::REQUEST, payload }.encode()
    };
    calls.map(frame).into()
}

const CNI_VARIABLES: [&str; 5] = ["CNI_COMMAND", "CNI_CONTAINERID", "CNI_IFNAME", "CNI_NETNS", "CNI_ARGS"];

/// A line for each variable, then the configuration.
fn cni(input: &[u8]) -> bool {
    let parts: Vec<_> = input.splitn(CNI_VARIABLES.len() + 1, |byte| *byte == b'\n').collect();
    let variable = |name: &str| {
        let value = parts.get(CNI_VARIABLES.iter().position(|known| *known == name)?)?;
        Some(OsString::from_vec(value.to_vec()))
    };
    let config = parts.last().copied().unwrap_or_default();
    Call::parse(variable, config)
        .map_err(|error| error.to_json(call::version_for_errors(config)).to_string())
        .is_ok()
}

fn cni_seeds() -> Vec<Vec<u8>> {
    let rest = r#"c1
eth0
/run/netns/c1
K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web;K8S_POD_UID=u1
{"cniVersion": "1.1.0", "ranges": ["10.1.0.0/24", "fd00::/64"], "mtu": 1450, "prevResult": {"ips": [{}]},
 "cni.dev/valid-attachments": [{"containerID": "c1", "ifname": "eth0"}]}"#;
    ["ADD", "CHECK", "DEL", "GC", "STATUS", "VERSION"]
        .map(|command| format!("{command}\n{rest}").into())
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_seed_is_understood_and_its_first_bytes_are_not() {
        for target in &TARGETS {
            for seed in (target.seeds)() {
                assert!((target.run)(&seed) && !(target.run)(&seed[..2]), "{}: {seed:?}", target.name);
            }
        }
    }
}
