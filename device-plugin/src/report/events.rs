//! Sends events about pods and about the node's GpuNode. A pod's events also go to its sidecar's log.
//!
//! kube's recorder folds an event that repeats within six minutes into the first, and counts it there.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    sync::Arc,
    time::{Duration, Instant},
};

use gpushare_api::{GpuNode, reason::EventReason};
use k8s_openapi::{api::core::v1::ObjectReference, jiff::Timestamp};
use kube::{
    Resource,
    runtime::events::{Event, EventType, Recorder, Reporter},
};
use tracing::{info, warn};

use crate::state::{ContainerAllocation, Plugin};

/// Between two events with one reason on one pod. A server that restarts its workers at once could cause two a second.
const MIN_INTERVAL: Duration = Duration::from_secs(5);
/// How long a recorder remembers an event.
const FOLD_WINDOW: Duration = Duration::from_secs(6 * 60);
/// How many of its latest events a pod's sidecar is sent.
const MAX_POD_EVENTS: usize = 20;
/// The API server refuses an event with a longer message.
const MAX_MESSAGE_BYTES: usize = 1024;

#[derive(Clone)]
pub struct EventText {
    reason: EventReason,
    /// What the plugin did, in one word.
    action: &'static str,
    message: String,
    /// Events of one reason and action are repeats of each other if they have the same key.
    fold_key: String,
}

impl EventText {
    /// Only an event with the same message counts as a repeat.
    pub fn new(reason: EventReason, action: &'static str, message: String) -> Self {
        Self { reason, action, fold_key: message.clone(), message }
    }

    /// For a message with figures that differ each time. The folded event keeps the first.
    pub fn folded_by(self, key: &str) -> Self {
        Self { fold_key: key.into(), ..self }
    }

    /// Adds `namespace/name` of as many of the pods as fit in an event.
    fn naming<'a>(&self, heading: &str, pods: impl Iterator<Item = &'a &'a ContainerAllocation>) -> Self {
        let names = Vec::from_iter(BTreeSet::from_iter(pods.map(|pod| format!("{}/{}", pod.namespace, pod.pod))));
        let with_first = |count: usize| {
            let list = match (&names[..count], names.len() - count) {
                ([], 0) => "none".into(),
                ([], more) => more.to_string(),
                (listed, 0) => listed.join(", "),
                (listed, more) => format!("{} and {more} more", listed.join(", ")),
            };
            format!("{} {heading}: {list}.", self.message)
        };
        let fitting = (1..=names.len()).rev().map(with_first).find(|message| message.len() <= MAX_MESSAGE_BYTES);
        Self::new(self.reason, self.action, fitting.unwrap_or_else(|| with_first(0)))
    }
}

pub struct EventSender {
    plugin: Arc<Plugin>,
    /// When each pod, by UID, last had an event with each reason.
    last_sent: BTreeMap<(String, EventReason), Instant>,
    /// A recorder ignores the message when it folds, which would hide a fault on a second GPU. So each fold key has a
    /// recorder of its own, kept here with the time of its last use.
    recorders: BTreeMap<String, (Recorder, Instant)>,
}

impl EventSender {
    pub fn new(plugin: Arc<Plugin>) -> Self {
        Self { plugin, last_sent: BTreeMap::new(), recorders: BTreeMap::new() }
    }

    /// Does nothing if the pod has just had an event with the same reason.
    pub fn warn_pod(&mut self, allocation: &ContainerAllocation, text: &EventText) {
        self.last_sent.retain(|_, when| when.elapsed() < MIN_INTERVAL);
        let key = (allocation.pod_uid.clone(), text.reason);
        if let Entry::Vacant(entry) = self.last_sent.entry(key) {
            entry.insert(Instant::now());
            self.warn_pod_now(allocation, text);
        }
    }

    /// As [`Self::warn_pod`], without its rate limit.
    pub fn warn_pod_now(&mut self, allocation: &ContainerAllocation, text: &EventText) {
        self.plugin.state.send_modify(|state| {
            let events = state.pod_events.entry(allocation.pod_uid.clone()).or_default();
            events.push_back(format!("{:.0} {}: {}", Timestamp::now(), text.reason, text.message));
            events.drain(..events.len().saturating_sub(MAX_POD_EVENTS));
        });
        let pod = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(allocation.namespace.clone()),
            name: Some(allocation.pod.clone()),
            uid: Some(allocation.pod_uid.clone()),
            ..ObjectReference::default()
        };
        self.send(pod, EventType::Warning, text);
    }

    /// The GpuNode's event names the pods of every namespace. A pod's event names only those of its own.
    pub fn warn_node_and_pods(&mut self, pods: &[&ContainerAllocation], text: &EventText) {
        self.send(self.gpu_node(), EventType::Warning, &text.naming("Pods affected", pods.iter()));
        for pod in pods {
            let same_namespace = pods.iter().filter(|other| other.namespace == pod.namespace);
            self.warn_pod(pod, &text.naming("Pods affected in this namespace", same_namespace));
        }
    }

    pub fn inform_node(&mut self, text: &EventText) {
        self.send(self.gpu_node(), EventType::Normal, text);
    }

    fn gpu_node(&self) -> ObjectReference {
        let mut reference = GpuNode::new(&self.plugin.config.node_name, Default::default()).object_ref(&());
        reference.uid.clone_from(&self.plugin.state.borrow().gpu_node_uid);
        reference
    }

    fn send(&mut self, about: ObjectReference, type_: EventType, text: &EventText) {
        let EventText { reason, action, message, fold_key } = text.clone();
        info!(%reason, about = about.name, "{message}");
        self.recorders.retain(|_, (_, last_used)| last_used.elapsed() < FOLD_WINDOW);
        let (recorder, last_used) = self.recorders.entry(fold_key).or_insert_with(|| {
            let instance = Some(self.plugin.config.node_name.clone());
            let reporter = Reporter { controller: "gpushare".into(), instance };
            (Recorder::new(self.plugin.client.clone(), reporter), Instant::now())
        });
        *last_used = Instant::now();
        let note = Some(message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned());
        let event = Event { type_, reason: reason.to_string(), action: action.into(), note, secondary: None };
        // A slow API server must not delay the next poll of the GPU.
        let recorder = recorder.clone();
        tokio::spawn(async move {
            if let Err(error) = recorder.publish(&event, &about).await {
                warn!(%reason, "writing an event: {error}");
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::allocation;

    fn message(pods: impl Iterator<Item = String>) -> String {
        let allocations: Vec<_> = pods.map(|pod| allocation(&pod, Some(1))).collect();
        EventText::new(EventReason::GpuFault, "Test", "A fault.".into())
            .naming("Pods", Vec::from_iter(&allocations).iter())
            .message
    }

    #[test]
    fn each_pod_is_named_once() {
        assert_eq!(message(["b", "a", "b"].map(String::from).into_iter()), "A fault. Pods: team/a, team/b.");
        assert_eq!(message([].into_iter()), "A fault. Pods: none.");
    }

    #[test]
    fn pods_that_do_not_fit_in_an_event_are_counted() {
        let message = message((0..48).map(|n| format!("{n:093}")));
        assert!(message.len() <= MAX_MESSAGE_BYTES && message.ends_with("08 and 39 more."), "{message}");
    }
}
