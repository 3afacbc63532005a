//! Groups workloads, pods and events into families. A family is one object that a user wrote, with the ReplicaSets or
//! Jobs that were made from it and all of their pods.

use std::collections::{BTreeMap, HashMap};

use gpushare_api::{
    pod,
    workload::{Demand, Workload},
};
use k8s_openapi::{
    api::core::v1::{Event, Pod},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::core::ObjectMeta;

use super::{
    facts::last_seen,
    target::{KINDS, Target},
};

#[derive(Debug, Default)]
pub struct Family {
    /// Of a kind that is not built in, only the name is known, and its newest pod stands for its template.
    pub root: Workload,
    pub children: Vec<Workload>,
    pub pods: Vec<Pod>,
    pub refusal: Option<Refusal>,
}

/// Why the API server does not create a family's pods.
#[derive(Debug)]
pub struct Refusal {
    pub message: String,
    /// The name of the Job whose pods are refused, if it is one.
    pub job: Option<String>,
    /// True if only `doctor`'s own dry run has met it so far.
    pub is_foreseen: bool,
}

pub fn controller(metadata: &ObjectMeta) -> Option<&OwnerReference> {
    metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))
}

pub fn is_built_in(kind: &str, api_version: &str) -> bool {
    ["v1", "apps/v1", "batch/v1"].contains(&api_version) && KINDS.iter().any(|(own, _)| *own == kind)
}

fn uid(metadata: &ObjectMeta) -> String {
    metadata.uid.clone().unwrap_or_default()
}

impl Family {
    fn of(root: Workload) -> Self {
        Self { root, ..Self::default() }
    }

    pub fn of_pod(pod: Pod) -> Self {
        Self { pods: vec![pod.clone()], ..Self::of(pod.into()) }
    }

    /// For a controller that is known only by references to it.
    fn of_unknown(kind: &str, name: &str, namespace: Option<&String>, uid: &str) -> Self {
        let (name, namespace, uid) = (Some(name.into()), namespace.cloned(), Some(uid.into()));
        let metadata = ObjectMeta { name, namespace, uid, ..ObjectMeta::default() };
        Self::of(Workload { kind: kind.into(), metadata, demand: Demand::Unmet, ..Workload::default() })
    }

    /// Such as "Deployment team/web".
    pub fn title(&self) -> String {
        format!("{} {}/{}", self.root.kind, self.namespace(), self.name())
    }

    pub fn name(&self) -> &str {
        self.root.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.root.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn live_pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| !pod::has_ended(pod) && pod.metadata.deletion_timestamp.is_none())
    }

    /// Whether the family is replacing the pods of one ReplicaSet with those of another.
    pub fn is_rolling_out(&self) -> bool {
        let replica_sets = self.children.iter().filter(|child| child.kind == "ReplicaSet");
        replica_sets.filter(|child| child.demand != Demand::Paused).count() > 1
    }

    /// An event outlives its cause by an hour. It still holds if its object lacks pods, and has created none since.
    fn current_refusal(&self, events: &HashMap<&str, &Event>) -> Option<Refusal> {
        [&self.root].into_iter().chain(&self.children).find_map(|member| {
            let message = match member.kind.as_str() {
                "Deployment" | "ReplicaSet" => member.replica_failure.clone()?,
                _ => {
                    let uid = uid(&member.metadata);
                    let event = events.get(uid.as_str()).filter(|_| member.demand == Demand::Unmet)?;
                    let own = |pod: &&Pod| controller(&pod.metadata).is_some_and(|owner| owner.uid == uid);
                    let created =
                        self.pods.iter().filter(own).filter_map(|pod| pod.metadata.creation_timestamp.as_ref());
                    event.message.clone().filter(|_| created.map(|time| time.0).max() <= last_seen(event))?
                }
            };
            let job = member.metadata.name.clone().filter(|_| member.kind == "Job");
            Some(Refusal { message, job, is_foreseen: false })
        })
    }
}

/// `events` tell of pods that could not be created. The `target` heads a family even if it has a parent.
pub fn group(workloads: Vec<Workload>, mut pods: Vec<Pod>, events: &[Event], target: Option<&Target>) -> Vec<Family> {
    let (mut families, mut root_of) = (BTreeMap::new(), HashMap::new());
    let (children, roots): (Vec<_>, Vec<_>) = workloads.into_iter().partition(|workload| {
        controller(&workload.metadata).is_some_and(|owner| is_built_in(&owner.kind, &owner.api_version))
            && !target.is_some_and(|target| target.is(&workload.kind, workload.metadata.name.as_deref()))
    });
    families.extend(roots.into_iter().map(|root| (uid(&root.metadata), Family::of(root))));
    for child in children {
        let parent = controller(&child.metadata).map(|owner| owner.uid.clone()).unwrap_or_default();
        match families.get_mut(&parent) {
            Some(family) => {
                root_of.insert(uid(&child.metadata), parent);
                family.children.push(child);
            }
            None => drop(families.insert(uid(&child.metadata), Family::of(child))),
        }
    }

    pods.sort_by_key(|pod| std::cmp::Reverse(pod.metadata.creation_timestamp.as_ref().map(|time| time.0)));
    for pod in pods {
        let Some(owner) = controller(&pod.metadata) else {
            families.insert(uid(&pod.metadata), Family::of_pod(pod));
            continue;
        };
        let family = families.entry(root_of.get(&owner.uid).unwrap_or(&owner.uid).clone()).or_insert_with(|| {
            let mut family = Family::of_unknown(&owner.kind, &owner.name, pod.metadata.namespace.as_ref(), &owner.uid);
            family.root.pod = pod.clone();
            family
        });
        family.pods.push(pod);
    }

    let mut by_age: Vec<_> = events.iter().collect();
    by_age.sort_by_key(|event| last_seen(event));
    let mut latest = HashMap::new();
    for event in by_age {
        let object = &event.involved_object;
        let [uid, kind, version, name] = [&object.uid, &object.kind, &object.api_version, &object.name]
            .map(|text| text.as_deref().unwrap_or_default());
        latest.insert(uid, event);
        if !is_built_in(kind, version) && is_about_gpus(event) {
            families
                .entry(uid.into())
                .or_insert_with(|| Family::of_unknown(kind, name, object.namespace.as_ref(), uid));
        }
    }

    let mut families: Vec<_> = families.into_values().collect();
    families.iter_mut().for_each(|family| family.refusal = family.current_refusal(&latest));
    families.sort_by_cached_key(Family::title);
    families
}

/// Whether gpushare's webhook or a quota of GPUs refused the pod.
pub fn is_about_gpus(event: &Event) -> bool {
    event.message.as_ref().is_some_and(|text| text.contains("gpushare.dev") || text.contains("nvidia.com/gpu"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn metadata(name: &str, owner: Option<(&str, &str)>, second: u32) -> Value {
        let owners = Vec::from_iter(owner.map(|(kind, name)| {
            json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": name, "controller": true})
        }));
        json!({"name": name, "namespace": "n", "uid": name, "ownerReferences": owners, "creationTimestamp": at(second)})
    }

    fn at(second: u32) -> String {
        format!("2026-01-01T00:00:{second:02}Z")
    }

    fn workload(kind: &str, name: &str, owner: Option<(&str, &str)>, demand: Demand) -> Workload {
        Workload {
            kind: kind.into(),
            metadata: from_value(metadata(name, owner, 0)).unwrap(),
            demand,
            ..Default::default()
        }
    }

    fn pod(name: &str, owner: Option<(&str, &str)>, second: u32) -> Pod {
        from_value(json!({"metadata": metadata(name, owner, second)})).unwrap()
    }

    fn refused(kind: &str, name: &str, message: &str) -> Event {
        let object = json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "namespace": "n", "uid": name});
        from_value(json!({"involvedObject": object, "message": message, "lastTimestamp": at(5)})).unwrap()
    }

    #[test]
    fn pods_belong_to_the_object_that_the_user_wrote_or_named() {
        let sizes = |target: Option<Target>| {
            let workloads = vec![
                workload("ReplicaSet", "web-1", Some(("Deployment", "web")), Demand::Met),
                workload("Deployment", "web", None, Demand::Met),
            ];
            let pods =
                vec![pod("a", Some(("ReplicaSet", "web-1")), 0), pod("b", Some(("Ray", "r")), 0), pod("c", None, 0)];
            let families = group(workloads, pods, &[], target.as_ref());
            families.iter().map(|family| format!("{}={}", family.title(), family.pods.len())).collect::<Vec<_>>()
        };
        assert_eq!(sizes(None), ["Deployment n/web=1", "Pod n/c=1", "Ray n/r=1"]);
        let named = sizes(Target::parse("rs/web-1", None).ok());
        assert_eq!(named, ["Deployment n/web=0", "Pod n/c=1", "Ray n/r=1", "ReplicaSet n/web-1=1"]);
    }

    #[test]
    fn a_refusal_holds_only_while_pods_are_lacking_and_none_is_newer() {
        for (demand, pod_created, expected) in
            [(Demand::Unmet, 4, true), (Demand::Unmet, 5, true), (Demand::Unmet, 6, false), (Demand::Met, 4, false)]
        {
            let (workloads, owner) = (vec![workload("StatefulSet", "db", None, demand)], Some(("StatefulSet", "db")));
            let families =
                group(workloads, vec![pod("a", owner, pod_created)], &[refused("StatefulSet", "db", "no")], None);
            assert_eq!(families[0].refusal.is_some(), expected, "{demand:?} {pod_created}");
        }
    }

    #[test]
    fn a_custom_workload_with_no_pod_is_known_by_a_refusal_that_concerns_gpus() {
        let ours = r#"admission webhook "pods.gpushare.dev" denied the request"#;
        let events = [refused("Ray", "r", ours), refused("Ray", "cpu", "no"), refused("StatefulSet", "gone", ours)];
        let families = group(Vec::new(), Vec::new(), &events, None);
        let found: Vec<_> = families.iter().map(|family| (family.name(), family.refusal.is_some())).collect();
        assert_eq!(found, [("r", true)]);
    }
}
