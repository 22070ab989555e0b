//! Services and their EndpointSlices, and the backends among which kube-proxy would choose on a node.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use hostlane_model::address::Family;
use hostlane_model::reason::Reason;
use hostlane_model::service::{MAX_BACKENDS, ServicePort};

use super::input::{Endpoint, EndpointSlice, Key, Service};
use super::{Cluster, Kind, Subject};

/// Every port has its own list of backends, so a Service costs its ports times its endpoints.
const MAX_PORTS_TIMES_ENDPOINTS: usize = 50_000;

/// One port at one ClusterIP, as every node sees it.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Frontend {
    service: Key,
    ineligible: Option<Reason>,
    node_local: bool,
    endpoints: BTreeMap<SocketAddr, Endpoint>,
}

impl Frontend {
    fn depends_on_node(&self) -> bool {
        let hinted = |endpoint: &Endpoint| !endpoint.for_nodes.is_empty() || !endpoint.for_zones.is_empty();
        self.ineligible.is_none() && (self.node_local || self.endpoints.values().any(hinted))
    }

    pub fn seen_from(&self, node: &str, zone: Option<&str>) -> ServicePort {
        let backends = self.ineligible.map_or_else(|| self.backends(node, zone), Err);
        ServicePort { name: self.service.to_string(), backends }
    }

    fn backends(&self, node: &str, zone: Option<&str>) -> Result<Vec<SocketAddr>, Reason> {
        let in_reach = |endpoint: &Endpoint| !self.node_local || endpoint.node.as_deref() == Some(node);
        let those = |wanted: fn(&Endpoint) -> bool| -> Vec<_> {
            self.endpoints.iter().filter(|(_, endpoint)| wanted(endpoint) && in_reach(endpoint)).collect()
        };
        let ready = those(|endpoint| endpoint.ready);
        let chosen = if ready.is_empty() {
            those(|endpoint| endpoint.draining)
        } else if self.node_local {
            ready
        } else {
            hinted(&ready, Some(node), |endpoint| &endpoint.for_nodes)
                .or_else(|| hinted(&ready, zone, |endpoint| &endpoint.for_zones))
                .unwrap_or(ready)
        };
        match chosen.len() {
            0 => Err(Reason::NoEndpoints),
            1..=MAX_BACKENDS => Ok(chosen.into_iter().map(|(backend, _)| *backend).collect()),
            _ => Err(Reason::ServiceFeature),
        }
    }
}

type Candidate<'a> = (&'a SocketAddr, &'a Endpoint);

/// Hints count only if every ready endpoint has one, and some endpoint is meant for this place.
fn hinted<'a>(
    ready: &[Candidate<'a>],
    place: Option<&str>,
    hints: fn(&Endpoint) -> &Vec<String>,
) -> Option<Vec<Candidate<'a>>> {
    let place = place?;
    let meant = |(_, endpoint): &Candidate<'_>| hints(endpoint).iter().any(|hint| hint == place);
    let chosen: Vec<_> = ready.iter().copied().filter(meant).collect();
    (!chosen.is_empty() && ready.iter().all(|(_, endpoint)| !hints(endpoint).is_empty())).then_some(chosen)
}

#[derive(Debug, Default)]
pub(super) struct Services {
    pub services: HashMap<Key, Service>,
    pub slices: HashMap<Key, EndpointSlice>,
    by_address: HashMap<IpAddr, Key>,
    slices_of: HashMap<Key, BTreeSet<Key>>,
    pub frontends: HashMap<SocketAddr, Frontend>,
    /// The frontends whose backends differ from node to node.
    pub node_dependent: BTreeSet<SocketAddr>,
    /// The frontends that changed since the last commit, and whether each existed then.
    pub changed: BTreeMap<SocketAddr, bool>,
    pub oversized: BTreeSet<Key>,
}

impl Services {
    fn slices_of(&self, service: &Key) -> impl Iterator<Item = &EndpointSlice> {
        self.slices_of.get(service).into_iter().flatten().map(|key| &self.slices[key])
    }

    fn endpoints(&self, service: &Key, family: Family, port_name: &str) -> BTreeMap<SocketAddr, Endpoint> {
        let mut endpoints = BTreeMap::<_, Endpoint>::new();
        for slice in self.slices_of(service).filter(|slice| slice.family == family) {
            let Some(&port) = slice.ports.get(port_name) else { continue };
            for endpoint in slice.endpoints.iter().flatten() {
                // An endpoint on its way between slices is in both, and one copy may be stale.
                let backend = SocketAddr::new(endpoint.address, port);
                if endpoints.get(&backend).is_none_or(|known| !known.ready) {
                    endpoints.insert(backend, endpoint.clone());
                }
            }
        }
        endpoints
    }

    /// The endpoints of a Service, with each slice and each hint counted as one more.
    fn weight(&self, service: &Key) -> usize {
        let endpoint = |endpoint: &Endpoint| 1 + endpoint.for_nodes.len() + endpoint.for_zones.len();
        self.slices_of(service).map(|it| 1 + it.endpoints.iter().flatten().map(endpoint).sum::<usize>()).sum()
    }

    fn refresh(&mut self, key: &Key) {
        let Some(service) = self.services.get(key) else { return };
        let is_known =
            !self.oversized.contains(key) && self.slices_of(key).all(|slice| slice.endpoints.is_some());
        let ineligible = if is_known { service.ineligible } else { Some(Reason::ServiceFeature) };
        let frontend = |(address, port_name): (SocketAddr, &str)| {
            let endpoints = match ineligible {
                None => self.endpoints(key, Family::of(address.ip()), port_name),
                Some(_) => BTreeMap::new(),
            };
            (
                address,
                Frontend { service: key.clone(), ineligible, node_local: service.node_local, endpoints },
            )
        };
        for (address, frontend) in addresses(service).map(frontend).collect::<Vec<_>>() {
            if self.frontends.get(&address) != Some(&frontend) {
                self.withdraw(address);
                self.node_dependent.extend(frontend.depends_on_node().then_some(address));
                self.frontends.insert(address, frontend);
            }
        }
    }

    fn withdraw(&mut self, address: SocketAddr) {
        let existed = self.frontends.remove(&address).is_some();
        self.node_dependent.remove(&address);
        self.changed.entry(address).or_insert(existed);
    }
}

fn addresses(service: &Service) -> impl Iterator<Item = (SocketAddr, &str)> {
    let at = |&ip| service.ports.iter().map(move |(name, &port)| (SocketAddr::new(ip, port), name.as_str()));
    service.cluster_ips.iter().flat_map(at)
}

impl Cluster {
    pub fn set_service(&mut self, key: Key, service: Option<Service>) {
        let services = &mut self.services;
        let kept: BTreeSet<_> = service.iter().flat_map(addresses).map(|(address, _)| address).collect();
        let earlier = services.services.remove(&key);
        for address in earlier.iter().flat_map(|it| &it.cluster_ips) {
            if services.by_address.get(address) == Some(&key) {
                services.by_address.remove(address);
            }
        }
        services
            .by_address
            .extend(service.iter().flat_map(|it| &it.cluster_ips).map(|it| (*it, key.clone())));
        for (address, _) in earlier.iter().flat_map(addresses) {
            // Another Service may have been given the address meanwhile.
            let own = services.frontends.get(&address).is_some_and(|frontend| frontend.service == key);
            if own && !kept.contains(&address) {
                services.withdraw(address);
            }
        }
        services.services.extend(service.map(|service| (key.clone(), service)));
        self.refresh_service(&key);
    }

    fn refresh_service(&mut self, key: &Key) {
        let services = &mut self.services;
        let is_oversized = |it: &&Service| it.ports.len() * services.weight(key) > MAX_PORTS_TIMES_ENDPOINTS;
        match services.services.get(key).filter(is_oversized) {
            None => drop(services.oversized.remove(key)),
            Some(service) if services.oversized.insert(key.clone()) => {
                let subject = Subject { kind: Kind::Service, key: key.clone(), uid: service.uid.clone() };
                self.warnings.push(subject.refusal(format!(
                    "Its ports times its endpoints exceed {MAX_PORTS_TIMES_ENDPOINTS}. It is left to kube-proxy."
                )));
            }
            Some(_) => {}
        }
        services.refresh(key);
    }

    pub fn set_endpoint_slice(&mut self, key: Key, slice: Option<EndpointSlice>) {
        let services = &mut self.services;
        let owner =
            |slice: &EndpointSlice| Key { namespace: key.namespace.clone(), name: slice.service.clone() };
        let old_owner = services.slices.remove(&key).as_ref().map(owner);
        let new_owner = slice.as_ref().map(owner);
        if let Some(owner) = &old_owner
            && let Some(siblings) = services.slices_of.get_mut(owner)
            && siblings.remove(&key)
            && siblings.is_empty()
        {
            services.slices_of.remove(owner);
        }
        if let Some((slice, owner)) = slice.zip(new_owner.clone()) {
            services.slices_of.entry(owner).or_default().insert(key.clone());
            services.slices.insert(key, slice);
        }
        BTreeSet::from([old_owner, new_owner]).iter().flatten().for_each(|owner| self.refresh_service(owner));
    }

    pub fn service_with(&self, cluster_ip: IpAddr) -> Option<&Key> {
        self.services.by_address.get(&cluster_ip)
    }

    /// Every endpoint of a Service, ready or not, each with `port`.
    pub fn endpoints_of(&self, service: &Key, port: u16) -> BTreeSet<SocketAddr> {
        let endpoints = self.services.slices_of(service).flat_map(|slice| slice.endpoints.iter().flatten());
        endpoints.map(|endpoint| SocketAddr::new(endpoint.address, port)).collect()
    }
}
