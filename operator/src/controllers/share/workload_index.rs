//! One namespace's workloads, their pods and their `FailedCreate` events, joined by the UID of the pods' controller.
//! It holds one entry for each controller, however many pods or events that has.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::{api::core::v1::Event, jiff::Timestamp};

use super::{failed_create::FailedCreate, pod::SharePod, workload::Workload};

#[derive(Default)]
pub struct WorkloadIndex {
    /// By the object's own kind and name.
    pub workloads: BTreeMap<(String, String), Workload>,
    pub events: BTreeMap<String, LatestEvent>,
    pub pods: HashMap<String, ControlledPods>,
}

pub struct LatestEvent {
    event_name: String,
    pub failure: FailedCreate,
    /// The kind and name of a controller that is not among the watched workloads.
    pub unwatched: Option<(String, String)>,
    /// When the controller last created a pod, which may have gone since.
    newest_pod: Option<Timestamp>,
}

/// The share pods of one controller.
#[derive(Default)]
pub struct ControlledPods {
    pub share: String,
    count: i32,
    pub terminating: i32,
    pub unschedulable: i32,
    /// Those whose scheduler says that the GPUs are full.
    pub without_room: i32,
    newest: Option<Timestamp>,
}

impl WorkloadIndex {
    pub fn is_empty(&self) -> bool {
        self.workloads.is_empty() && self.events.is_empty() && self.pods.is_empty()
    }

    /// Adds a pod with the `step` 1, and removes it with -1.
    pub fn count_pod(&mut self, pod: &SharePod, step: i32) {
        let Some(controller) = &pod.controller else { return };
        let pods = self.pods.entry(controller.clone()).or_default();
        pods.share.clone_from(&pod.share.name);
        pods.count += step;
        pods.terminating += step * i32::from(pod.is_terminating);
        pods.unschedulable += step * i32::from(pod.is_unschedulable);
        pods.without_room += step * i32::from(pod.lacks_room());
        pods.newest = pods.newest.max(pod.created);
        if let Some(event) = self.events.get_mut(controller) {
            event.newest_pod = event.newest_pod.max(pods.newest);
        }
        if pods.count == 0 {
            self.pods.remove(controller);
        }
    }

    pub fn set_event(&mut self, name: &str, event: Option<&Event>) {
        let Some(event) = event else { return self.events.retain(|_, latest| latest.event_name != name) };
        let (object, failure) = (&event.involved_object, FailedCreate::of(event));
        let Some(uid) = &object.uid else { return };
        if self.events.get(uid).is_some_and(|latest| latest.failure.seen > failure.seen) {
            return;
        }
        let is_watched = matches!(object.api_version.as_deref(), Some("apps/v1" | "batch/v1"));
        let unwatched = object.kind.clone().zip(object.name.clone()).filter(|_| !is_watched);
        let newest_pod = self.pods.get(uid).and_then(|pods| pods.newest);
        self.events.insert(uid.clone(), LatestEvent { event_name: name.into(), failure, unwatched, newest_pod });
    }
}

impl LatestEvent {
    pub fn pod_was_created_since(&self) -> bool {
        self.newest_pod >= Some(self.failure.seen)
    }
}
