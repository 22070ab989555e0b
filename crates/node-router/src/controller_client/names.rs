//! The names of pods and Services by their addresses, which a router needs only for records, logs and the CLI.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostlane_api::address;
use hostlane_api::controller::{Addresses, Identity, MAX_IDENTIFIED};
use hostlane_model::flow::Party;
use parking_lot::Mutex;

use super::Client;

/// Short, because addresses are reused.
const LIFETIME: Duration = Duration::from_secs(10);
const CAPACITY: usize = 8192;
const TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub enum Name {
    Pod(Arc<Party>),
    /// With its namespace.
    Service(Arc<str>),
}

#[derive(Default)]
pub(super) struct Cache(Mutex<HashMap<IpAddr, (Instant, Option<Name>)>>);

impl Name {
    pub fn pod(&self) -> Option<&Arc<Party>> {
        if let Self::Pod(pod) = self { Some(pod) } else { None }
    }

    pub fn service(&self) -> Option<&Arc<str>> {
        if let Self::Service(name) = self { Some(name) } else { None }
    }

    fn of(Identity { namespace, name, workload }: Identity) -> Option<Self> {
        match workload {
            Some(workload) => Some(Self::Pod(Arc::new(Party { namespace, name, workload }))),
            None => (!name.is_empty()).then(|| Self::Service(format!("{namespace}/{name}").into())),
        }
    }
}

impl Cache {
    /// Leaves out the addresses that have no name, or none yet.
    pub async fn look_up(
        &self,
        addresses: BTreeSet<IpAddr>,
        client: Option<Client>,
    ) -> HashMap<IpAddr, Name> {
        let (mut found, mut missing) = (HashMap::new(), Vec::new());
        for address in addresses {
            match self.0.lock().get(&address).filter(|(at, _)| at.elapsed() < LIFETIME) {
                Some((_, name)) => found.extend(name.clone().map(|name| (address, name))),
                None => missing.push(address),
            }
        }
        let Some(mut client) = client else { return found };
        for part in missing.chunks(MAX_IDENTIFIED) {
            let question = Addresses { addresses: part.iter().copied().map(address::encode).collect() };
            let Ok(Ok(answer)) = tokio::time::timeout(TIMEOUT, client.identify_all(question)).await else {
                break;
            };
            let mut names = self.0.lock();
            if names.len() + part.len() > CAPACITY {
                names.clear();
            }
            for (address, name) in part.iter().zip(answer.into_inner().identities.into_iter().map(Name::of)) {
                found.extend(name.clone().map(|name| (*address, name)));
                names.insert(*address, (Instant::now(), name));
            }
        }
        found
    }
}
