//! Workloads whose pods are refused, and rolling updates that cannot finish.

use gpushare_operator::controllers::share::PodController;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, ReplicaSet, StatefulSet},
    batch::v1::Job,
};
use serde::de::DeserializeOwned;

use super::*;

const FULL_QUOTA: &str = "pods \"w-x7\" is forbidden: exceeded quota: gpus, \
    requested: requests.gpushare.dev/memory-gib=4, used: requests.gpushare.dev/memory-gib=8, \
    limited: requests.gpushare.dev/memory-gib=8";
const INSECURE: &str = "pods \"w-x7\" is forbidden: violates PodSecurity \"restricted:latest\": runAsNonRoot != true";
const NO_CONTAINER: &str = "admission webhook \"w\" denied the request: the GpuShare \"s\" gives the GPU to another";

impl Fixture {
    /// Its name is also its UID.
    fn workload<K: PodController + DeserializeOwned>(&mut self, name: &str, changes: Value) {
        let template = json!({"metadata": {"labels": {"gpushare.dev/share": "s"}}});
        let mut object = json!({"metadata": {"name": name, "uid": name}, "spec": {"template": template}});
        json_patch::merge(&mut object, &changes);
        self.index.set_workload::<K>(&Key::new("ns", name), Some(&from_value(object).unwrap()));
    }

    /// The controller `w` fails to create a pod now.
    fn refuse(&mut self, api_version: &str, error: &str) {
        let event = json!({
            "metadata": {}, "lastTimestamp": time(self.second), "message": format!("Error creating: {error}"),
            "involvedObject": {"apiVersion": api_version, "kind": "Custom", "name": "w", "uid": "w"},
        });
        self.index.set_event(&Key::new("ns", "w.1"), Some(&from_value(event).unwrap()));
    }

    fn pod_of(&mut self, controller: &str, name: &str, mut changes: Value) {
        let owners = json!([{"uid": controller, "controller": true}]);
        let metadata = json!({"metadata": {"ownerReferences": owners, "creationTimestamp": time(self.second)}});
        json_patch::merge(&mut changes, &metadata);
        self.pod(name, changes);
    }

    /// A ReplicaSet of the Deployment `web`, which has 2 replicas. The counts are its wanted, created and available pods.
    fn revision(&mut self, number: u32, [wanted, created, available]: [u32; 3], error: Option<&str>) {
        let failure = error.map(|error| {
            json!({"type": "ReplicaFailure", "status": "True", "reason": "FailedCreate", "message": error,
                   "lastTransitionTime": time(self.second)})
        });
        let annotations = json!({
            "deployment.kubernetes.io/revision": number.to_string(), "deployment.kubernetes.io/desired-replicas": "2",
        });
        let set = json!({
            "metadata": {"annotations": annotations, "ownerReferences": [{"kind": "Deployment", "name": "web", "controller": true}]},
            "spec": {"replicas": wanted},
            "status": {"replicas": created, "availableReplicas": available, "conditions": Vec::from_iter(failure)},
        });
        self.workload::<ReplicaSet>(&format!("web-{number}"), set);
    }

    fn reason_after_a_while(&mut self) -> &str {
        self.writes_after(1);
        self.second += 60;
        self.reason()
    }
}

fn refused_until<K: PodController + DeserializeOwned>(short: Value, cures: &[Value]) {
    let mut fixture = Fixture::new();
    fixture.workload::<K>("w", short.clone());
    assert_eq!(fixture.reason(), "NoPods");
    fixture.refuse("apps/v1", INSECURE);
    let another_share = json!({"spec": {"template": {"metadata": {"labels": {"gpushare.dev/share": "t"}}}}});
    for cure in cures.iter().chain([&another_share]) {
        fixture.assert_ready_says("PodsRefused", &format!("{} w: its pods are refused: violates", K::kind(&())));
        let mut cured = short.clone();
        json_patch::merge(&mut cured, cure);
        fixture.workload::<K>("w", cured);
        assert_eq!(fixture.reason(), "NoPods", "{cure}");
        fixture.workload::<K>("w", short.clone());
    }
    fixture.index.set_workload::<K>(&Key::new("ns", "w"), None);
    assert_eq!(fixture.reason(), "NoPods");
}

#[test]
fn a_workload_is_refused_only_while_it_wants_more_pods_of_the_share() {
    refused_until::<StatefulSet>(json!({}), &[json!({"spec": {"replicas": 0}}), json!({"status": {"replicas": 1}})]);
    let on_nodes = json!({"status": {"desiredNumberScheduled": 2, "updatedNumberScheduled": 1}});
    refused_until::<DaemonSet>(on_nodes, &[json!({"status": {"updatedNumberScheduled": 2}})]);
    let cures = [
        json!({"spec": {"suspend": true}}),
        json!({"status": {"active": 2}}),
        json!({"status": {"active": 1, "succeeded": 2}}),
        json!({"status": {"conditions": [{"type": "Failed", "status": "True"}]}}),
    ];
    refused_until::<Job>(json!({"spec": {"parallelism": 2, "completions": 3}}), &cures);
}

#[test]
fn an_event_stops_counting_once_a_pod_was_created_after_it_or_it_is_old() {
    let mut fixture = Fixture::new();
    fixture.workload::<Job>("w", json!({}));
    fixture.refuse("batch/v1", INSECURE);
    assert_eq!(fixture.reason(), "PodsRefused");
    fixture.pod_of("w", "a", json!({}));
    fixture.pod_of("w", "a", json!({"status": {"phase": "Failed"}}));
    assert_eq!(fixture.reason(), "NoPods");

    fixture.refuse("batch/v1", INSECURE);
    assert_eq!(fixture.reason(), "PodsRefused");
    assert!(!fixture.writes_after(1000));
    assert!(fixture.writes_after(1000));
    assert_eq!(fixture.reason(), "NoPods");
}

#[test]
fn a_cure_counts_before_the_controller_tries_again() {
    let mut fixture = Fixture::new();
    fixture.second = 10;
    fixture.quota(8, 10, json!({}));
    fixture.revision(1, [2, 0, 0], Some(FULL_QUOTA));
    fixture
        .assert_ready_says("QuotaExceeded", "Deployment web: its pods are refused, because the quota gpus has 8 of 10");
    fixture.quota(8, 12, json!({}));
    fixture.assert_ready_says("NoPods", "tries again");
    fixture.quota(8, 10, json!({}));
    assert_eq!(fixture.reason(), "QuotaExceeded");
    fixture.edit(json!({"memory": "2Gi"}));
    assert_eq!(fixture.reason(), "NoPods");

    fixture.revision(1, [2, 0, 0], Some(NO_CONTAINER));
    assert_eq!(fixture.reason(), "PodsRefused");
    fixture.edit(json!({"containers": ["main"]}));
    assert_eq!(fixture.reason(), "NoPods");

    fixture.revision(1, [2, 0, 0], Some(INSECURE));
    for (level, reason) in [("restricted", "PodsRefused"), ("baseline", "NoPods")] {
        let labels = json!({"pod-security.kubernetes.io/enforce": level});
        let namespace = json!({"labels": labels, "managedFields": [{"time": time(fixture.second)}]});
        fixture.index.set_namespace("ns", Some(&from_value(namespace).unwrap()));
        assert_eq!(fixture.reason(), reason);
    }
}

#[test]
fn a_custom_controller_is_tied_to_the_share_by_the_webhooks_error_or_by_its_other_pods() {
    let mut fixture = Fixture::new();
    fixture.second = 10;
    fixture.refuse("example.com/v1", NO_CONTAINER);
    fixture.assert_ready_says("PodsRefused", "Custom w");
    fixture.refuse("example.com/v1", INSECURE);
    assert_eq!(fixture.reason(), "NoPods");

    fixture.pod_of("w", "a", json!({}));
    assert_eq!(fixture.reason(), "PodsWaiting");
    fixture.refuse("example.com/v1", INSECURE);
    assert_eq!(fixture.reason(), "PodsRefused");
    fixture.index.set_event(&Key::new("ns", "w.1"), None);
    assert_eq!(fixture.reason(), "PodsWaiting");
}

#[test]
fn a_rolling_update_is_stuck_only_if_no_old_pod_will_ever_leave() {
    let updating = || {
        let mut fixture = Fixture::new();
        let refusal = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        fixture.revision(1, [2, 2, 2], None);
        fixture.revision(2, [1, 1, 0], None);
        fixture.pod_of("web-2", "new", json!({"spec": {"nodeName": null}, "status": {"conditions": [refusal]}}));
        fixture
    };
    let mut fixture = updating();
    assert_eq!(fixture.reason(), "PodsWaiting");
    fixture.second += 5;
    fixture.assert_ready_says("RolloutStuck", "no GPU that it may use has room for another 4 GiB: set maxSurge: 0");

    type Change = fn(&mut Fixture);
    let not_stuck: [(&str, Change); 5] = [
        ("an old pod has left", |fixture| fixture.revision(1, [1, 1, 1], None)),
        ("an old pod is leaving", |fixture| {
            fixture.pod_of("web-1", "old", json!({"metadata": {"deletionTimestamp": time(9)}}));
        }),
        ("another new pod is starting", |fixture| fixture.revision(2, [2, 2, 0], None)),
        ("it is the old pod that waits", |fixture| fixture.revision(3, [1, 1, 1], None)),
        ("the GPU has room", |fixture| fixture.gpu(json!({"freeGib": 4}), &[])),
    ];
    for (case, change) in not_stuck {
        let mut fixture = updating();
        change(&mut fixture);
        assert_eq!(fixture.reason_after_a_while(), "PodsWaiting", "{case}");
    }
}

#[test]
fn a_rolling_update_is_stuck_on_a_full_quota_and_stays_so_for_a_new_leader() {
    let updating = |status| {
        let mut fixture = Fixture { status, ..Fixture::new() };
        fixture.deliver_status();
        fixture.quota(8, 8, json!({}));
        fixture.revision(1, [2, 2, 2], None);
        fixture.revision(2, [1, 0, 0], Some(FULL_QUOTA));
        fixture
    };
    let mut fixture = updating(GpuShareStatus::default());
    assert_eq!(fixture.reason_after_a_while(), "RolloutStuck");
    fixture.assert_ready_says("RolloutStuck", "the quota gpus has 8 of 8");
    assert!(!updating(fixture.status).writes_after(1));
}
