//! Failures, in the shape that the CNI specification gives them.

use std::fmt::Display;

use serde_json::{Value, json};

/// Codes below 100 are the specification's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    IncompatibleVersion = 1,
    UnknownContainer = 3,
    InvalidEnvironment = 4,
    Io = 5,
    Undecodable = 6,
    InvalidConfig = 7,
    TryAgain = 11,
    NotAvailable = 50,
    Exhausted = 100,
    InterfaceExists = 101,
    Kernel = 102,
    /// CHECK found the pod's network changed.
    Drifted = 103,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Code {
    pub fn because(self, message: impl Display) -> Error {
        Error { code: self, message: message.to_string() }
    }
}

impl Error {
    pub fn to_json(&self, version: &str) -> Value {
        json!({"cniVersion": version, "code": self.code as u32, "msg": self.message})
    }
}

pub trait OrFail<T> {
    fn or_fail(self, code: Code, doing: impl Display) -> Result<T>;
}

impl<T, E: Display> OrFail<T> for Result<T, E> {
    fn or_fail(self, code: Code, doing: impl Display) -> Result<T> {
        self.map_err(|cause| code.because(format_args!("{doing}: {cause}")))
    }
}
