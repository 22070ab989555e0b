//! Reads and validates a call, before anything is changed.

use std::ffi::OsString;
use std::path::PathBuf;

use hostlane_model::sandbox::{PodRef, SandboxId};
use hostlane_model::wiring::{MIN_IPV6_MTU, PodNetwork};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Code, OrFail, Result};
use crate::pool::Pool;

pub const VERSIONS: [&str; 3] = ["0.4.0", "1.0.0", LATEST];
pub const LATEST: &str = "1.1.0";
/// In bytes. A GC call that lists ten thousand attachments fits.
pub const MAX_INPUT: usize = 4 << 20;

#[derive(Debug)]
pub enum Call {
    Add(Request),
    Check(Request),
    Del(SandboxId),
    Gc { valid: Vec<SandboxId> },
    Status,
    Version { asked_in: &'static str },
}

#[derive(Debug)]
pub struct Request {
    pub version: &'static str,
    pub container_id: String,
    pub interface: String,
    pub netns: PathBuf,
    pub pod: Option<PodRef>,
    pub pools: Vec<Pool>,
    pub mtu: u32,
    pub previous: Option<CniResult>,
}

/// The result of the plugins before this one, or for CHECK of the whole chain.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct CniResult {
    pub interfaces: Vec<Value>,
    pub ips: Vec<Value>,
    pub routes: Vec<Value>,
    pub dns: Option<Value>,
}

#[derive(Deserialize)]
struct Attachment {
    #[serde(rename = "containerID")]
    container_id: String,
    ifname: String,
}

type Config = Map<String, Value>;

impl Call {
    /// `variable` looks up the environment.
    pub fn parse(variable: impl Fn(&str) -> Option<OsString>, input: &[u8]) -> Result<Self> {
        let environment = Environment(&variable);
        let command = environment.required("CNI_COMMAND")?;
        let config = || decode(input).and_then(|config| Ok((version(&config)?, config)));
        let latest_config = || match config()? {
            (LATEST, config) => Ok(config),
            (older, _) => Err(Code::IncompatibleVersion
                .because(format!("{command} needs cniVersion {LATEST}, not {older}"))),
        };
        match &*command {
            "ADD" => Ok(Self::Add(Request::parse(&environment, config()?)?)),
            "CHECK" => match Request::parse(&environment, config()?)? {
                Request { previous: None, .. } => {
                    Err(Code::InvalidConfig.because("CHECK needs a prevResult"))
                }
                request => Ok(Self::Check(request)),
            },
            // Whatever else is wrong with the configuration must not keep a pod from being removed.
            "DEL" => config().and_then(|_| {
                Ok(Self::Del(SandboxId::of(&environment.container_id()?, &environment.interface()?)))
            }),
            "GC" => Ok(Self::Gc { valid: valid_attachments(&latest_config()?)? }),
            "STATUS" => network(&latest_config()?).map(|_| Self::Status),
            "VERSION" => Ok(Self::Version { asked_in: version_for_errors(input) }),
            _ => Err(invalid("CNI_COMMAND", &command, "one of ADD, DEL, CHECK, GC, STATUS and VERSION")),
        }
    }
}

/// The caller's version if it can be read, and otherwise the latest.
pub fn version_for_errors(input: &[u8]) -> &'static str {
    decode(input).and_then(|config| version(&config)).unwrap_or(LATEST)
}

impl Request {
    pub fn id(&self) -> SandboxId {
        SandboxId::of(&self.container_id, &self.interface)
    }

    fn parse(environment: &Environment, (version, config): (&'static str, Config)) -> Result<Self> {
        let (pools, mtu) = network(&config)?;
        Ok(Self {
            version,
            container_id: environment.container_id()?,
            interface: environment.interface()?,
            netns: environment.netns()?,
            pod: environment.pod()?,
            pools,
            mtu,
            previous: field(&config, "prevResult")?,
        })
    }
}

fn decode(input: &[u8]) -> Result<Config> {
    if input.len() > MAX_INPUT {
        return Err(Code::Undecodable.because(format!("the configuration is larger than {MAX_INPUT} bytes")));
    }
    serde_json::from_slice(input)
        .or_fail(Code::Undecodable, "the configuration is not a JSON object in UTF-8")
}

fn field<T: DeserializeOwned>(config: &Config, name: &str) -> Result<Option<T>> {
    Option::deserialize(config.get(name).unwrap_or(&Value::Null))
        .or_fail(Code::InvalidConfig, format!("invalid {name}"))
}

fn required<T: DeserializeOwned>(config: &Config, name: &str) -> Result<T> {
    field(config, name)?
        .ok_or_else(|| Code::InvalidConfig.because(format!("the configuration has no {name}")))
}

fn version(config: &Config) -> Result<&'static str> {
    let asked: String = required(config, "cniVersion")?;
    VERSIONS.into_iter().find(|known| *known == asked).ok_or_else(|| {
        Code::IncompatibleVersion
            .because(format!("cniVersion {asked:.20} is not one of {}", VERSIONS.join(", ")))
    })
}

fn network(config: &Config) -> Result<(Vec<Pool>, u32)> {
    let PodNetwork { ranges, mtu } =
        PodNetwork { ranges: required(config, "ranges")?, mtu: required(config, "mtu")? };
    let ipv6 = ranges.iter().filter(|range| range.addr().is_ipv6()).count();
    if ranges.is_empty() || ipv6 > 1 || ranges.len() - ipv6 > 1 {
        return Err(
            Code::InvalidConfig.because("ranges must hold one IPv4 range, one IPv6 range, or one of each")
        );
    }
    let least = if ipv6 > 0 { MIN_IPV6_MTU } else { 68 };
    if !(least..=65535).contains(&mtu) {
        return Err(Code::InvalidConfig.because(format!("mtu {mtu} is not between {least} and 65535")));
    }
    let pool = |range| {
        Pool::new(range)
            .ok_or_else(|| Code::InvalidConfig.because(format!("the range {range} has no room for a pod")))
    };
    Ok((ranges.into_iter().map(pool).collect::<Result<_>>()?, mtu))
}

fn valid_attachments(config: &Config) -> Result<Vec<SandboxId>> {
    // The second is the name that libcni 1.2 gave it. Absent is not empty: that would remove every pod.
    let keys = ["cni.dev/valid-attachments", "cni.dev/attachments"];
    let key = keys.into_iter().find(|key| config.contains_key(*key));
    let key = key.ok_or_else(|| Code::InvalidConfig.because(format!("GC needs {}", keys[0])))?;
    let valid: Vec<Attachment> = field(config, key)?.unwrap_or_default();
    Ok(valid.iter().map(|attachment| SandboxId::of(&attachment.container_id, &attachment.ifname)).collect())
}

struct Environment<'a>(&'a dyn Fn(&str) -> Option<OsString>);

impl Environment<'_> {
    fn optional(&self, name: &str) -> Result<String> {
        (self.0)(name)
            .unwrap_or_default()
            .into_string()
            .map_err(|value| invalid(name, &value.to_string_lossy(), "UTF-8"))
    }

    fn required(&self, name: &str) -> Result<String> {
        let value = Some(self.optional(name)?).filter(|value| !value.is_empty());
        value.ok_or_else(|| Code::InvalidEnvironment.because(format!("{name} is not set")))
    }

    fn checked(&self, name: &str, expected: &str, is_valid: impl Fn(&str) -> bool) -> Result<String> {
        let value = self.required(name)?;
        if is_valid(&value) { Ok(value) } else { Err(invalid(name, &value, expected)) }
    }

    fn container_id(&self) -> Result<String> {
        self.checked("CNI_CONTAINERID", "a letter or digit, then letters, digits, '_', '.' or '-'", |id| {
            id.starts_with(|first: char| first.is_ascii_alphanumeric())
                && id.chars().all(|next| next.is_ascii_alphanumeric() || "_.-".contains(next))
        })
    }

    fn interface(&self) -> Result<String> {
        self.checked(
            "CNI_IFNAME",
            "an interface name of at most 15 bytes, without '/', ':', '%' or spaces",
            |name| {
                name.len() <= 15
                    && ![".", "..", "all", "default"].contains(&name)
                    && !name.contains(|next: char| {
                        next.is_whitespace() || next.is_control() || "/:%".contains(next)
                    })
            },
        )
    }

    fn netns(&self) -> Result<PathBuf> {
        self.checked("CNI_NETNS", "an absolute path", |path| path.starts_with('/')).map(PathBuf::from)
    }

    fn pod(&self) -> Result<Option<PodRef>> {
        let arguments = self.optional("CNI_ARGS")?;
        let pairs = arguments.split(';').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('='));
        let pairs: Vec<_> = pairs
            .collect::<Option<_>>()
            .ok_or_else(|| invalid("CNI_ARGS", &arguments, "KEY=VALUE pairs joined by ';'"))?;
        let value = |name| {
            pairs
                .iter()
                .find(|(key, value)| *key == name && !value.is_empty())
                .map(|(_, value)| (*value).to_owned())
        };
        match ["K8S_POD_NAMESPACE", "K8S_POD_NAME", "K8S_POD_UID"].map(value) {
            [Some(namespace), Some(name), uid] => {
                Ok(Some(PodRef { namespace, name, uid: uid.unwrap_or_default() }))
            }
            [None, None, None] => Ok(None),
            // Taken for no pod at all, it would escape its policies.
            _ => Err(invalid(
                "CNI_ARGS",
                &arguments,
                "both K8S_POD_NAMESPACE and K8S_POD_NAME, or nothing of a pod",
            )),
        }
    }
}

fn invalid(name: &str, value: &str, expected: &str) -> crate::error::Error {
    Code::InvalidEnvironment.because(format!("{name} is \"{value:.200}\", but must be {expected}"))
}
