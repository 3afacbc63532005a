//! Which of the resources that look like GPUs any node offers, kept in memory for the warning that none does.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, RwLock},
};

use futures::StreamExt;
use gpushare_api::{mistake, quantity};
use k8s_openapi::api::core::v1::Node;
use kube::{Client, runtime::watcher::Config};

use crate::watch::{self, Change};

#[derive(Default)]
pub struct OfferedResources(RwLock<State>);

#[derive(Default)]
struct State {
    by_node: HashMap<String, Vec<String>>,
    is_synced: bool,
}

impl OfferedResources {
    pub async fn follow(self: Arc<Self>, client: Client) {
        let mut nodes = pin!(watch::changes::<Node>(&client, Config::default()));
        while let Some(change) = nodes.next().await {
            self.apply(change);
            tokio::task::coop::consume_budget().await;
        }
    }

    fn apply(&self, change: Change<Node>) {
        let mut state = self.0.write().unwrap();
        match change {
            Change::Set(key, node) => drop(state.by_node.insert(key.name, offered_by(&node))),
            Change::Gone(key) => drop(state.by_node.remove(&key.name)),
            Change::Synced => state.is_synced = true,
        }
    }

    /// False until every node has been seen.
    pub fn is_unoffered(&self, resource: &str) -> bool {
        let state = self.0.read().unwrap();
        state.is_synced && !state.by_node.values().flatten().any(|name| name == resource)
    }
}

/// The kubelet keeps the resource of a device plugin that was removed, with a capacity of 0.
fn offered_by(node: &Node) -> Vec<String> {
    let capacity = node.status.as_ref().and_then(|status| status.capacity.as_ref());
    let names = capacity.into_iter().flatten().map(|(name, _)| name);
    names.filter(|name| mistake::is_gpu_resource(name) && quantity::millis(capacity, name) > Some(0)).cloned().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::watch::Key;

    #[test]
    fn a_resource_is_unoffered_only_once_no_node_is_known_to_have_any() {
        let (resources, name) = (OfferedResources::default(), "nvidia.com/gpu");
        let node = |amount| {
            Change::Set(Key::new("", "n"), from_value(json!({"status": {"capacity": {name: amount}}})).unwrap())
        };
        for (change, expected) in
            [(node("0"), false), (Change::Synced, true), (node("2"), false), (Change::Gone(Key::new("", "n")), true)]
        {
            resources.apply(change);
            assert_eq!(resources.is_unoffered(name), expected);
        }
    }
}
