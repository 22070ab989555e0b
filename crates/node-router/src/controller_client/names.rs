//! The names of other nodes' pods, which a router needs only for logs and the CLI.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use hostlane_api::controller::Address;
use parking_lot::Mutex;

use super::Client;

/// Short, because addresses are reused.
const LIFETIME: Duration = Duration::from_secs(10);
const CAPACITY: usize = 4096;
const TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Cache(Mutex<HashMap<IpAddr, (Instant, String)>>);

impl Cache {
    pub async fn look_up(&self, address: IpAddr, client: Option<Client>) -> Option<String> {
        if let Some((_, name)) = self.0.lock().get(&address).filter(|(at, _)| at.elapsed() < LIFETIME) {
            return Some(name.clone());
        }
        let question = Address { address: hostlane_api::address::encode(address) };
        let name =
            tokio::time::timeout(TIMEOUT, client?.identify(question)).await.ok()?.ok()?.into_inner().pod?;
        let mut names = self.0.lock();
        if names.len() >= CAPACITY {
            names.clear();
        }
        names.insert(address, (Instant::now(), name.clone()));
        Some(name)
    }
}
