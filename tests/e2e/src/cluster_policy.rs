//! ClusterNetworkPolicies, which outlive the namespace of their test unless it deletes them.

use serde_json::{Value, json};

use crate::api::{self, items, text};
use crate::namespace::Namespace;
use crate::wait::{check, eventually};

const GROUP: &str = "policy.networking.k8s.io";

/// Deleted when dropped.
pub struct ClusterPolicy {
    pub name: String,
    path: String,
}

impl ClusterPolicy {
    pub const CRD: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/clusternetworkpolicies.policy.networking.k8s.io";

    /// Unless the cluster has it, installs a CRD that takes any spec, as a later version of the real one might.
    pub fn install_crd() {
        let any = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let schema = json!({"type": "object", "properties": {"spec": any, "status": any}});
        let crd = json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {
                "name": format!("clusternetworkpolicies.{GROUP}"),
                "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
            },
            "spec": {
                "group": GROUP,
                "scope": "Cluster",
                "names": {"kind": "ClusterNetworkPolicy", "plural": "clusternetworkpolicies"},
                "versions": [{
                    "name": "v1beta1", "served": true, "storage": true,
                    "schema": {"openAPIV3Schema": schema}, "subresources": {"status": {}},
                }],
            },
        });
        if api::get(Self::CRD).is_none() {
            api::apply(&crd);
        }
        eventually("the CRD to be served", || {
            check(api::get(&format!("/apis/{GROUP}/v1beta1/clusternetworkpolicies")).is_some(), "not found")
        });
    }

    /// Waits until hostlane's condition on it has this reason, and returns the message.
    #[track_caller]
    pub fn await_condition(&self, reason: &str) -> String {
        eventually(&format!("{} to be {reason}", self.name), || {
            let object = api::get(&self.path).ok_or("it has gone")?;
            let is_it = |it: &&Value| {
                (&it["type"], &it["reason"]) == (&json!("hostlane.io/Enforced"), &json!(reason))
                    && it["observedGeneration"] == object["metadata"]["generation"]
            };
            let found = items(&object["status"]["conditions"]).iter().find(is_it);
            found.map(|it| text(&it["message"]).into()).ok_or_else(|| object["status"].to_string())
        })
    }
}

impl Drop for ClusterPolicy {
    fn drop(&mut self) {
        api::request("DELETE", &self.path, "application/json", "");
    }
}

impl Namespace {
    /// A peer or a subject: all of this namespace's pods, or the one of this name.
    pub fn selecting(&self, pod: Option<&str>) -> Value {
        let namespace = json!({"matchLabels": {"kubernetes.io/metadata.name": self.name}});
        match pod {
            None => json!({"namespaces": namespace}),
            Some(pod) => {
                json!({"pods": {"namespaceSelector": namespace, "podSelector": {"matchLabels": {"pod": pod}}}})
            }
        }
    }

    /// It is of the Admin tier, and its subjects are this namespace's pods, unless `fields` say otherwise.
    pub fn cluster_policy(&self, name: &str, fields: Value) -> ClusterPolicy {
        let mut spec = json!({"tier": "Admin", "priority": 10, "subject": self.selecting(None)});
        fields.as_object().into_iter().flatten().for_each(|(key, value)| spec[key] = value.clone());
        let name = format!("{}-{name}", self.name);
        let object = json!({
            "apiVersion": format!("{GROUP}/v1beta1"), "kind": "ClusterNetworkPolicy", "metadata": {"name": name}, "spec": spec,
        });
        api::apply(&object);
        ClusterPolicy { name, path: api::path_of(&object) }
    }
}
