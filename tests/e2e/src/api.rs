//! The Kubernetes API, through one `kubectl proxy`: starting kubectl for each request would cost more
//! than the tests themselves.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use serde_json::{Value, json};

/// The shell ends the proxy when this process goes, however it goes.
static PROXY: LazyLock<(PathBuf, Child)> = LazyLock::new(|| {
    const SCRIPT: &str = r#"kubectl proxy --unix-socket "$0/api" & exec >&-; read -r _; kill $!; rm -r "$0""#;
    let folder = tempfile::tempdir().expect("a temporary folder").keep();
    let mut shell = Command::new("sh")
        .args(["-c", SCRIPT])
        .arg(&folder)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .expect("sh is on PATH");
    let started = BufReader::new(shell.stdout.as_mut().expect("it is piped")).lines().next();
    assert!(started.is_some(), "kubectl proxy did not start: is kubectl on PATH, and KUBECONFIG set?");
    (folder.join("api"), shell)
});

/// Returns the status and body of the response.
pub fn request(method: &str, path: &str, content_type: &str, body: &str) -> (u16, String) {
    let exchange = || -> std::io::Result<String> {
        let mut stream = UnixStream::connect(&PROXY.0)?;
        stream.set_read_timeout(Some(Duration::from_secs(90)))?;
        // In HTTP/1.0 a body is never chunked, and ends with the connection.
        let head = format!("{method} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Type: {content_type}");
        stream.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())?;
        let mut response = Vec::new();
        stream.read_to_end(&mut response)?;
        Ok(String::from_utf8_lossy(&response).into_owned())
    };
    let response = exchange().unwrap_or_else(|error| format!("HTTP/1.0 502\r\n\r\n{error}"));
    let (head, body) = response.split_once("\r\n\r\n").unwrap_or_default();
    (head.split_whitespace().nth(1).and_then(|status| status.parse().ok()).unwrap_or(502), body.to_owned())
}

#[track_caller]
fn demand(method: &str, path: &str, content_type: &str, body: &str) -> Option<Value> {
    match request(method, path, content_type, body) {
        (200..300, reply) => Some(serde_json::from_str(&reply).expect("the API server speaks JSON")),
        (404, _) if matches!(method, "GET" | "DELETE") => None,
        (status, reply) => panic!("{method} {path} gave {status}: {reply}"),
    }
}

#[track_caller]
pub fn get(path: &str) -> Option<Value> {
    demand("GET", path, "application/json", "")
}

#[track_caller]
pub fn list(path: &str) -> Vec<Value> {
    get(path).map(|list| items(&list["items"]).to_vec()).unwrap_or_default()
}

/// Deletes an object or a whole collection, if it is there.
#[track_caller]
pub fn delete(path: &str) {
    demand("DELETE", path, "application/json", "");
}

/// A JSON merge patch, in which null removes a field.
#[track_caller]
pub fn patch(path: &str, change: Value) {
    demand("PATCH", path, "application/merge-patch+json", &change.to_string());
}

/// Creates or replaces an object, and returns it as stored.
#[track_caller]
pub fn apply(object: &Value) -> Value {
    let path = format!("{}?fieldManager=e2e&force=true", path_of(object));
    demand("PATCH", &path, "application/apply-patch+yaml", &object.to_string()).unwrap_or_default()
}

pub fn path_of(object: &Value) -> String {
    let (version, metadata) = (text(&object["apiVersion"]), &object["metadata"]);
    let root = if version.contains('/') { "apis" } else { "api" };
    let scope = metadata["namespace"].as_str().map(|name| format!("/namespaces/{name}")).unwrap_or_default();
    let kind = text(&object["kind"]).to_lowercase();
    let plural = match kind.strip_suffix('y') {
        Some(stem) => format!("{stem}ies"),
        None if kind.ends_with('s') => format!("{kind}es"),
        None => format!("{kind}s"),
    };
    format!("/{root}/{version}{scope}/{plural}/{}", text(&metadata["name"]))
}

/// Overlays `change` on `base`, object by object.
pub fn merge(base: &mut Value, change: Value) {
    match change {
        Value::Object(fields) => {
            if !base.is_object() {
                *base = json!({});
            }
            fields.into_iter().for_each(|(name, value)| merge(&mut base[name], value));
        }
        other => *base = other,
    }
}

/// A string field; empty if absent.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A list field; empty if absent.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Whether a pod or a node is Ready, and not on its way out.
pub fn is_ready(object: &Value) -> bool {
    let conditions = items(&object["status"]["conditions"]);
    object["metadata"]["deletionTimestamp"].is_null()
        && conditions.iter().any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}
