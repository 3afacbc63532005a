//! A share's status, from objects as the watches deliver them.

mod refusals;
mod room;

use std::collections::HashSet;

use gpushare_api::{GpuNode, share_status::GpuShareStatus};
use gpushare_operator::{
    controllers::{Index, share::ShareIndex},
    watch::Key,
};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, from_value, json};

/// The share `s` of 4 GiB, with an API server that stores each status that is due.
struct Fixture {
    index: ShareIndex,
    spec: Value,
    /// The second at which the spec was written.
    edited: i64,
    status: GpuShareStatus,
    second: i64,
}

impl Fixture {
    fn new() -> Self {
        let mut fixture = Self {
            index: ShareIndex::default(),
            spec: json!({"memory": "4Gi"}),
            edited: 0,
            status: GpuShareStatus::default(),
            second: 0,
        };
        fixture.deliver_status();
        fixture.gpu(json!({}), &[]);
        fixture
    }

    fn deliver_status(&mut self) {
        let metadata = json!({"generation": 1, "managedFields": [{"time": time(self.edited)}]});
        let share = json!({"metadata": metadata, "spec": self.spec, "status": self.status});
        self.index.set_share(&Key::new("ns", "s"), Some(from_value(share).unwrap()));
    }

    fn edit(&mut self, changes: Value) {
        json_patch::merge(&mut self.spec, &changes);
        self.edited = self.second;
        self.deliver_status();
    }

    fn quota(&mut self, used: u32, hard: u32, labels: Value) {
        let gib = |amount: u32| json!({"requests.gpushare.dev/memory-gib": amount.to_string()});
        let quota = json!({"metadata": {"labels": labels}, "status": {"used": gib(used), "hard": gib(hard)}});
        self.index.set_quota(&Key::new("ns", "gpus"), Some(&from_value(quota).unwrap()));
    }

    fn pod(&mut self, name: &str, changes: Value) {
        let record = r#"{"share":{"name":"s","spec":{"memory":"4Gi"}}}"#;
        let main = json!({"name": "main", "resources": {"limits": {"gpushare.dev/memory-gib": "4"}}});
        let mut pod = json!({
            "metadata": {"uid": name, "annotations": {"gpushare.dev/admitted": record}},
            "spec": {"nodeName": "node", "containers": [main]},
            "status": {"containerStatuses": [{"name": "main", "state": {"running": {}}}]},
        });
        json_patch::merge(&mut pod, &changes);
        self.index.set_pod(&Key::new("ns", name), Some(&from_value(pod).unwrap()));
    }

    /// Each tenant is a pod's name, its use and its attachment.
    fn gpu(&mut self, changes: Value, tenants: &[(&str, u64, &str)]) {
        let tenants = tenants.iter().map(|(pod, used, mps)| {
            json!({"namespace": "ns", "pod": pod, "podUid": pod, "container": "main", "limitGib": 4,
                   "usedMib": used, "peakMib": used, "processes": 1, "mps": mps})
        });
        let mut gpu = json!({"tenants": tenants.collect::<Value>()});
        json_patch::merge(&mut gpu, &changes);
        self.gpus(&[gpu]);
    }

    fn gpus(&mut self, changes: &[Value]) {
        let gpus = changes.iter().enumerate().map(|(index, changes)| {
            let mut gpu = json!({
                "index": index, "uuid": "GPU-0", "model": "A10", "memoryMib": 16384, "shareableGib": 15, "freeGib": 3,
                "health": "Healthy", "mode": "Shared", "mps": "Active", "contexts": 0, "maxContexts": 48,
            });
            json_patch::merge(&mut gpu, changes);
            gpu
        });
        let gpus: Value = gpus.collect();
        let open = json!({"type": "Ready", "status": "True", "reason": "", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
        let node: GpuNode =
            from_value(json!({"metadata": {}, "spec": {}, "status": {"conditions": [open], "gpus": gpus}})).unwrap();
        self.index.set_gpu_node("node", Some(&node));
    }

    /// Lets time pass, and says whether the status was then written.
    fn writes_after(&mut self, seconds: i64) -> bool {
        self.second += seconds;
        let now = Timestamp::from_second(self.second).unwrap();
        let update = self.index.take_dirty().iter().find_map(|share| self.index.next_update(share, now));
        update.map(|update| self.status = update.status).inspect(|()| self.deliver_status()).is_some()
    }

    fn reason(&mut self) -> &str {
        self.writes_after(1);
        &self.status.conditions[0].reason
    }

    #[track_caller]
    fn assert_ready_says(&mut self, reason: &str, words: &str) {
        assert_eq!(self.reason(), reason);
        let ready = &self.status.conditions[0];
        assert!(ready.message.contains(words), "{}", ready.message);
        assert_eq!(ready.status == "True", ["NoPods", "PodsRunning"].contains(&reason));
    }
}

fn time(second: i64) -> String {
    Timestamp::from_second(second).unwrap().to_string()
}

fn tenant(namespace: &str, share: &str) -> Value {
    json!({"namespace": namespace, "pod": "a", "podUid": "a", "container": "main", "share": share, "limitGib": 4,
           "usedMib": 0, "peakMib": 0, "processes": 0, "mps": "Idle"})
}

#[test]
fn use_is_written_sparingly_trouble_at_once_and_nothing_when_idle() {
    let mut fixture = Fixture::new();
    fixture.pod("a", json!({}));
    fixture.gpu(json!({}), &[("a", 100, "Attached")]);
    assert_eq!(fixture.reason(), "PodsRunning");
    assert!(!fixture.writes_after(1));

    fixture.gpu(json!({}), &[("a", 200, "Attached")]);
    assert!(!fixture.writes_after(1));
    assert!(fixture.writes_after(15));
    assert_eq!(fixture.status.pods[0].used_mib, 200);

    fixture.gpu(json!({}), &[("a", 200, "Outside")]);
    assert_eq!(fixture.reason(), "OutsideMps");
    fixture.gpu(json!({"health": "Faulted"}), &[("a", 200, "Attached")]);
    assert_eq!(fixture.reason(), "GpuUnhealthy");
    assert!(!fixture.writes_after(3600));
}

#[test]
fn busy_shares_take_turns_to_write_their_usage_and_news_does_not_wait() {
    let mut fixture = Fixture::new();
    fixture.index.set_share(&Key::new("ns", "s"), None);
    let names: Vec<_> = (0..100).map(|number| format!("s{number}")).collect();
    let store = |fixture: &mut Fixture, name: &str, status: &GpuShareStatus| {
        let share = json!({"metadata": {}, "spec": {"memory": "4Gi"}, "status": status});
        fixture.index.set_share(&Key::new("ns", name), Some(from_value(share).unwrap()));
    };
    let of_share = |name: &str| {
        let record = json!({"share": {"name": name, "spec": {"memory": "4Gi"}}}).to_string();
        json!({"metadata": {"annotations": {"gpushare.dev/admitted": record}}})
    };
    for name in &names {
        store(&mut fixture, name, &GpuShareStatus::default());
        fixture.pod(name, of_share(name));
    }
    // Every pod's use changes every second. Returns the shares that are written.
    let tick = |fixture: &mut Fixture, second: i64| -> Vec<String> {
        fixture.gpu(json!({}), &Vec::from_iter(names.iter().map(|name| (name.as_str(), second as u64, "Attached"))));
        let (dirty, now) = (fixture.index.take_dirty(), Timestamp::from_second(second).unwrap());
        let write = |key: Key| {
            let update = fixture.index.next_update(&key, now)?;
            store(fixture, &key.name, &update.status);
            Some(key.name)
        };
        dirty.into_iter().filter_map(write).collect()
    };
    tick(&mut fixture, 0);

    let batches: Vec<_> = (100..110).map(|second| tick(&mut fixture, second)).collect();
    assert!(batches.iter().all(|batch| batch.len() == 10), "{batches:?}");
    assert_eq!(batches.concat().into_iter().collect::<HashSet<_>>().len(), names.len());

    let written = tick(&mut fixture, 200);
    let queued = names.iter().find(|name| !written.contains(name)).unwrap();
    fixture.pod("new", of_share(queued));
    assert!(tick(&mut fixture, 201).contains(queued));
}

#[test]
fn a_share_of_5000_pods_has_a_small_status_that_lists_trouble_first() {
    let mut fixture = Fixture::new();
    let names: Vec<_> = (0..2500).map(|number| format!("running-{number:04}")).collect();
    let refusal = json!({"type": "PodScheduled", "status": "False", "message": "no room ".repeat(500)});
    for name in &names {
        fixture.pod(name, json!({}));
        fixture.pod(&format!("not-{name}"), json!({"spec": {"nodeName": null}, "status": {"conditions": [refusal]}}));
    }
    let attachment = |name: &str| if name == "running-2499" { "Outside" } else { "Attached" };
    fixture.gpu(json!({}), &names.iter().map(|name| (name.as_str(), 1, attachment(name))).collect::<Vec<_>>());
    assert!(fixture.writes_after(1));
    assert_eq!((fixture.status.running_pods, fixture.status.waiting_pods), (2500, 2500));
    assert_eq!(fixture.status.pods[0].name, "running-2499");
    assert!(json!(fixture.status).to_string().len() < 48 << 10);
}

#[test]
fn a_waiting_pod_shows_the_container_that_holds_it_up_and_follows_free_memory() {
    let mut fixture = Fixture::new();
    let waiting =
        |name, reason| json!([{"name": name, "state": {"waiting": {"reason": reason, "message": "a\u{1b}b"}}}]);
    let (first, then) = (waiting("gpushare", "ImagePullBackOff"), waiting("main", "PodInitializing"));
    fixture.pod("a", json!({"status": {"initContainerStatuses": first, "containerStatuses": then}}));
    assert_eq!(fixture.reason(), "PodsWaiting");
    let entry = &fixture.status.waiting[0];
    assert_eq!((entry.reason.as_str(), entry.message.as_str()), ("ImagePullBackOff", "container gpushare: a b"));

    fixture.gpu(json!({"freeGib": 9}), &[]);
    assert!(fixture.writes_after(1));
    assert_eq!((fixture.status.largest_free_gib, fixture.status.largest_possible_gib), (Some(9), Some(15)));
}

#[test]
fn a_pod_is_not_shown_with_the_gpu_of_a_deleted_pod_of_its_name_and_leaves_when_it_ends() {
    let mut fixture = Fixture::new();
    fixture.gpu(json!({}), &[("a", 100, "Attached")]);
    fixture.pod("a", json!({"metadata": {"uid": "another"}}));
    assert_eq!(fixture.reason(), "PodsWaiting");
    fixture.pod("a", json!({"status": {"phase": "Succeeded"}}));
    assert_eq!(fixture.reason(), "NoPods");
    fixture.index.set_gpu_node("node", None);
    assert_eq!(fixture.reason(), "NoGpus");
}

#[test]
fn a_pod_on_a_gpu_that_is_not_for_it_says_so() {
    let mut fixture = Fixture::new();
    let mut blocked = tenant("ns", "s");
    blocked["blocked"] = "its GPU is kept for others".into();
    fixture.pod("a", json!({}));
    fixture.gpus(&[json!({"tenants": [blocked]})]);
    fixture.assert_ready_says("PodsWaiting", "pod a is waiting: its GPU is kept for others");
    assert_eq!(fixture.status.waiting[0].reason, "GpuNotAllowed");
}

#[test]
fn a_pod_runs_while_its_init_container_uses_the_share_and_takes_room_once() {
    let mut fixture = Fixture::new();
    fixture.edit(json!({"containers": ["build", "main"]}));
    let record = json!({"share": {"name": "s", "spec": fixture.spec}}).to_string();
    let pod = json!({
        "metadata": {"annotations": {"gpushare.dev/admitted": record}},
        "spec": {"initContainers": [{"name": "build", "resources": {"limits": {"gpushare.dev/memory-gib": "4"}}}]},
        "status": {
            "initContainerStatuses": [{"name": "build", "state": {"running": {}}}],
            "containerStatuses": [{"name": "main", "state": {"waiting": {"reason": "PodInitializing"}}}],
        },
    });
    fixture.pod("a", pod);
    let mut build = tenant("ns", "s");
    build["container"] = "build".into();
    fixture.gpus(&[json!({"freeGib": 11, "tenants": [build]})]);
    assert_eq!(fixture.reason(), "PodsRunning");
    assert_eq!((fixture.status.pods[0].container.as_str(), fixture.status.room_for_pods), ("build", Some(2)));
}
