//! An engine's seccomp profile, with hostlane's calls trapped.

use std::env::consts::ARCH;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::{Value, json};

const TRAPPED: [&str; 6] = ["connect", "listen", "accept", "accept4", "getsockname", "getpeername"];
const ALLOW: &str = "SCMP_ACT_ALLOW";
/// Of those that profiles ask about, the one that nerdctl gives by default.
const DEFAULT_CAPABILITY: &str = "CAP_SYS_CHROOT";

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Engine {
    Podman,
    Nerdctl,
    Runc,
}

pub fn allowing_all() -> Value {
    json!({"defaultAction": ALLOW})
}

pub fn trapping(mut profile: Value, engine: Engine, socket: &Path, ports: &str) -> Result<Value> {
    ensure!(profile["defaultAction"].is_string(), "it is not a seccomp profile: it has no defaultAction");
    ensure!(
        profile["listenerPath"].is_null(),
        "it already has a listenerPath, and a container can have only one"
    );
    let mut rules = list(&profile["syscalls"]).to_vec();
    // A trapped call that continues has passed the filter, so only what the profile allows may be trapped.
    for name in TRAPPED.map(Value::from) {
        let named = Vec::from_iter(
            rules.iter().filter(|rule| list(&rule["names"]).contains(&name) || rule["name"] == name),
        );
        let always_allows = |rule: &&Value| {
            let conditions = ["includes", "excludes"].iter().flat_map(|key| rule[key].as_object());
            rule["action"] == ALLOW && list(&rule["args"]).is_empty() && conditions.flatten().count() == 0
        };
        let is_allowed =
            named.iter().all(always_allows) && (!named.is_empty() || profile["defaultAction"] == ALLOW);
        ensure!(is_allowed, "it restricts {name}, which a trap would allow");
    }
    for rule in &mut rules {
        let rule = rule.as_object_mut().context("one of its syscalls is not an object")?;
        let names =
            rule.remove("name").into_iter().chain(rule.get("names").map(list).unwrap_or_default().to_vec());
        rule.insert("names".into(), names.filter(|name| !TRAPPED.iter().any(|own| name == own)).collect());
    }
    rules.retain(|rule| !list(&rule["names"]).is_empty());
    if engine != Engine::Podman {
        // The others read plain OCI, and would apply a rule whatever its conditions.
        rules.retain(applies);
    }
    rules.push(json!({"names": TRAPPED, "action": "SCMP_ACT_NOTIFY"}));
    profile["syscalls"] = rules.into();
    profile["listenerPath"] = socket.to_str().context("XDG_RUNTIME_DIR is not UTF-8")?.into();
    profile["listenerMetadata"] = ports.into();
    Ok(profile)
}

/// To a container on this machine with the default capabilities.
fn applies(rule: &Value) -> bool {
    let arch = Value::from(ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64"));
    let [includes, excludes] = [&rule["includes"], &rule["excludes"]];
    list(&includes["caps"]).iter().all(|it| it == DEFAULT_CAPABILITY)
        && list(&excludes["caps"]).iter().all(|it| it != DEFAULT_CAPABILITY)
        && (list(&includes["arches"]).is_empty() || list(&includes["arches"]).contains(&arch))
        && !list(&excludes["arches"]).contains(&arch)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trapped(engine: Engine, more: Value) -> Result<Value> {
        let rules = json!([{"names": TRAPPED, "action": ALLOW, "args": [], "includes": {}}, more]);
        trapping(json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": rules}), engine, "/s".as_ref(), "")
    }

    #[test]
    fn a_profile_allows_no_more_than_it_did() {
        let privileged = json!({"names": ["bpf"], "action": ALLOW, "includes": {"caps": ["CAP_SYS_ADMIN"]}});
        let trap = json!({"names": TRAPPED, "action": "SCMP_ACT_NOTIFY"});
        assert_eq!(
            trapped(Engine::Podman, privileged.clone()).unwrap()["syscalls"],
            json!([privileged, trap])
        );
        assert_eq!(trapped(Engine::Nerdctl, privileged).unwrap()["syscalls"], json!([trap]));
        let refusal =
            trapped(Engine::Podman, json!({"name": "listen", "action": "SCMP_ACT_ERRNO"})).unwrap_err();
        assert!(refusal.to_string().contains("restricts \"listen\""));
        assert!(
            trapping(json!({"defaultAction": "SCMP_ACT_ERRNO"}), Engine::Runc, "/s".as_ref(), "").is_err()
        );
        assert!(trapping(json!([]), Engine::Runc, "/s".as_ref(), "").is_err());
    }
}
