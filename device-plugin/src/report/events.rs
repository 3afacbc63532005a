//! Events on pods and on the node's GpuNode. A pod's also go into its sidecar's log.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use gpushare_api::GpuNode;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{Api, Resource, api::ObjectMeta};
use tracing::{info, warn};

use crate::state::{Holding, Plugin};

/// A server that restarts its workers at once could cause an event twice a second.
const QUIET: Duration = Duration::from_secs(5);
const HISTORY: usize = 20;
const MOST_NAMES: usize = 50;

pub struct Events {
    plugin: Arc<Plugin>,
    /// When each pod last had an event for each reason.
    recent: BTreeMap<(String, &'static str), Instant>,
}

/// `namespace/name` of each pod, once.
fn names<'a>(holdings: impl Iterator<Item = &'a &'a Holding>) -> String {
    let names: BTreeSet<_> = holdings.map(|holding| format!("{}/{}", holding.namespace, holding.pod)).collect();
    let more = if names.len() > MOST_NAMES { format!(" and {} more", names.len() - MOST_NAMES) } else { String::new() };
    let listed: Vec<_> = names.into_iter().take(MOST_NAMES).collect();
    if listed.is_empty() { "none".into() } else { listed.join(", ") + &more }
}

impl Events {
    pub fn new(plugin: Arc<Plugin>) -> Self {
        Self { plugin, recent: BTreeMap::new() }
    }

    pub fn warn_pod(&mut self, holding: &Holding, reason: &'static str, message: String) {
        self.recent.retain(|_, when| when.elapsed() < QUIET);
        let key = (holding.pod_uid.clone(), reason);
        if self.recent.contains_key(&key) {
            return;
        }
        self.recent.insert(key, Instant::now());
        self.plugin.state.send_modify(|state| {
            let history = state.history.entry(holding.pod_uid.clone()).or_default();
            history.push_back(format!("{:.0} {reason}: {message}", Timestamp::now()));
            history.drain(..history.len().saturating_sub(HISTORY));
        });
        let pod = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(holding.namespace.clone()),
            name: Some(holding.pod.clone()),
            uid: Some(holding.pod_uid.clone()),
            ..ObjectReference::default()
        };
        self.send(pod, "Warning", reason, message);
    }

    /// For what must be told even if the pod has just had an event for that reason.
    pub fn forget(&mut self, holding: &Holding, reason: &'static str) {
        self.recent.remove(&(holding.pod_uid.clone(), reason));
    }

    /// The GpuNode's event names every pod. A pod's names only those of its own namespace.
    pub fn warn_all(&mut self, holdings: &[&Holding], reason: &'static str, message: &str) {
        self.send(self.gpu_node(), "Warning", reason, format!("{message} Pods affected: {}.", names(holdings.iter())));
        for holding in holdings {
            let own = names(holdings.iter().filter(|other| other.namespace == holding.namespace));
            self.warn_pod(holding, reason, format!("{message} Pods affected in this namespace: {own}."));
        }
    }

    pub fn tell_node(&self, reason: &'static str, message: String) {
        self.send(self.gpu_node(), "Normal", reason, message);
    }

    fn gpu_node(&self) -> ObjectReference {
        let mut reference = GpuNode::new(&self.plugin.config.node_name, Default::default()).object_ref(&());
        reference.uid.clone_from(&self.plugin.state.borrow().gpu_node_uid);
        reference
    }

    fn send(&self, about: ObjectReference, kind: &str, reason: &'static str, message: String) {
        info!(reason, about = about.name, "{message}");
        let api = Api::<Event>::namespaced(self.plugin.client.clone(), about.namespace.as_deref().unwrap_or("default"));
        let now = Some(Time(Timestamp::now()));
        let event = Event {
            metadata: ObjectMeta { generate_name: Some("gpushare-".into()), ..ObjectMeta::default() },
            involved_object: about,
            type_: Some(kind.into()),
            reason: Some(reason.into()),
            message: Some(message),
            source: Some(EventSource {
                component: Some("gpushare".into()),
                host: Some(self.plugin.config.node_name.clone()),
            }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        };
        // A slow API server must not delay the next look at the GPU.
        tokio::spawn(async move {
            if let Err(error) = api.create(&Default::default(), &event).await {
                warn!(reason, "writing an event: {error}");
            }
        });
    }
}
