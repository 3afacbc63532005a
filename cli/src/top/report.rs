//! The rows that `top` shows. Scripts read `-o json`, so the field names must not change.

use std::collections::HashSet;

use gpushare_api::{
    GpuNode, GpuShare,
    condition::{self, READY},
    gpu_settings::GpuSettings,
    names::MEMORY_RESOURCE,
    node::{Attachment, Gpu, Health, KeptBy, KeptFor, Mode, Quarantine},
    pod::{self, WaitingState},
    reason::WaitingReason,
};
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;
use serde::Serialize;

use super::team::TeamRows;
use crate::{cluster::Listed, pods};

#[derive(Debug, Default, Serialize)]
pub struct Overview {
    /// Null for all namespaces.
    pub namespace: Option<String>,
    pub gpus: Vec<GpuRow>,
    pub pods: Vec<ContainerRow>,
    pub waiting: Vec<WaitingRow>,
    #[serde(flatten)]
    pub team: TeamRows,
    /// Remarks on what is missing from the rows, and on nodes that take no pods.
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuRow {
    pub node: String,
    pub index: u32,
    pub uuid: String,
    pub model: String,
    pub health: Health,
    pub message: Option<String>,
    pub mode: Mode,
    pub shareable_gib: u32,
    /// The memory that no container holds.
    pub free_gib: u32,
    /// The same, but 0 if the GPU is cordoned, or kept from the namespace that is shown or from any with `-A`.
    pub available_gib: u32,
    pub cordoned: bool,
    pub draining: bool,
    pub kept_for: Option<KeptFor>,
    pub external_gib: u32,
    pub contexts: u32,
    pub max_contexts: u32,
    pub utilization_percent: Option<u32>,
    pub recent_faults: u32,
    pub faults_repeat: bool,
    /// One for each container on the GPU, of any namespace.
    #[serde(skip)]
    pub segments: Vec<Segment>,
}

#[derive(Debug)]
pub struct Segment {
    /// Its place among this GPU's listed pods. None for another namespace's.
    pub key: Option<usize>,
    pub limit_gib: u32,
    pub used_mib: u64,
}

/// One container. A figure that the user may not read is null.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerRow {
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub share: Option<String>,
    pub node: String,
    pub gpu: Option<String>,
    pub gpu_index: Option<u32>,
    pub used_mib: Option<u64>,
    pub peak_mib: Option<u64>,
    /// Null for a whole GPU.
    pub limit_gib: Option<u32>,
    pub suggested_gib: Option<u32>,
    pub compute_limit_percent: Option<u32>,
    pub compute_burst: bool,
    /// Null if it is not measured.
    pub busy_percent: Option<u32>,
    pub mps: Option<Attachment>,
    pub quarantine: Option<Quarantine>,
    /// Why it may not start on this GPU.
    pub blocked: Option<String>,
    #[serde(skip)]
    pub key: Option<usize>,
}

#[derive(Debug, Serialize)]
pub struct WaitingRow {
    pub namespace: String,
    pub pod: String,
    pub share: Option<String>,
    pub node: Option<String>,
    pub reason: String,
    pub message: String,
}

/// The peak and a tenth more, in whole GiB. A container that has used nothing yet gets no advice.
pub fn suggested_gib(peak_mib: u64) -> Option<u32> {
    (peak_mib > 0).then(|| (peak_mib + peak_mib / 10).div_ceil(1024) as u32)
}

/// What to say if no node offers GPUs. The view of only one node cannot show that.
pub fn note_on_cluster(nodes: &[GpuNode], only_node: Option<&str>) -> Option<String> {
    let offers_none = only_node.is_none() && nodes.iter().all(|node| node.status.is_none());
    offers_none.then(|| "No node offers GPUs: `kubectl gpushare doctor` says why.".into())
}

impl Overview {
    /// For someone who may read GpuNodes.
    pub fn of_nodes(nodes: &[GpuNode], pending: Listed<Pod>, namespace: Option<&str>) -> Self {
        let (mut report, mut without_status) = (Self::default(), Vec::new());
        for (node, spec, status) in nodes.iter().map(|node| (node.name_any(), &node.spec, &node.status)) {
            let Some(status) = status else {
                without_status.push(node);
                continue;
            };
            if let Some(closed) = condition::find(&status.conditions, READY).filter(|_| !status.is_open()) {
                report.notes.push(format!("{node} takes no new pods. {}", closed.message));
            }
            let first = report.gpus.len();
            status.gpus.iter().for_each(|gpu| report.add_gpu(&node, gpu, spec.gpu(gpu.index), namespace));
            if status.plugin_is_gone() {
                for row in report.gpus[first..].iter_mut().filter(|row| row.health == Health::Healthy) {
                    (row.health, row.message) = (Health::Starting, Some("unchecked until its plugin is back".into()));
                }
            }
        }
        report.notes.extend(match &without_status[..] {
            [] => None,
            [node] => Some(format!("{node} takes no pods: it is disabled, or has not joined the cluster.")),
            [node, others @ ..] => Some(format!(
                "{node} and {} more take no pods: they are disabled, or have not joined the cluster.",
                others.len()
            )),
        });
        match pending {
            Ok(pending) => report.waiting = pending.iter().filter_map(waiting).collect(),
            Err(_) => report.notes.push("Waiting pods are left out, since you may not list pods here.".into()),
        }
        for container in &report.pods {
            let Some(cause) = &container.blocked else { continue };
            let is_its_pod = |row: &&mut WaitingRow| row.namespace == container.namespace && row.pod == container.pod;
            if let Some(row) = report.waiting.iter_mut().find(is_its_pod) {
                (row.reason, row.message) = (WaitingReason::GpuNotAllowed.to_string(), cause.clone());
            }
        }
        report
    }

    fn add_gpu(&mut self, node: &str, gpu: &Gpu, settings: GpuSettings, namespace: Option<&str>) {
        let (mut segments, first) = (Vec::new(), self.pods.len());
        for tenant in &gpu.tenants {
            let key = namespace.is_none_or(|name| name == tenant.namespace).then_some(self.pods.len() - first);
            segments.push(Segment {
                key,
                limit_gib: tenant.limit_gib.unwrap_or(gpu.shareable_gib),
                used_mib: tenant.used_mib,
            });
            self.pods.extend(key.map(|_| ContainerRow {
                namespace: tenant.namespace.clone(),
                pod: tenant.pod.clone(),
                container: tenant.container.clone(),
                share: tenant.share.clone(),
                node: node.into(),
                gpu: Some(gpu.uuid.clone()),
                gpu_index: Some(gpu.index),
                used_mib: Some(tenant.used_mib),
                peak_mib: Some(tenant.peak_mib),
                limit_gib: tenant.limit_gib,
                suggested_gib: suggested_gib(tenant.peak_mib),
                compute_limit_percent: tenant.compute_limit_percent,
                compute_burst: tenant.compute_burst,
                busy_percent: tenant.busy_percent,
                mps: tenant.limit_gib.and(Some(tenant.mps)),
                quarantine: tenant.quarantine,
                blocked: tenant.blocked.clone(),
                key,
            }));
        }
        let Gpu { index, uuid, model, health, message, mode, shareable_gib, free_gib, .. } = gpu.clone();
        let Gpu { external_gib, contexts, max_contexts, utilization_percent, recent_faults, faults_repeat, .. } = *gpu;
        // Placement obeys the spec even while the node's plugin is down, and the status is out of date.
        let cordoned = gpu.cordoned || settings.is_closed();
        let is_admitted = settings.admits(namespace.unwrap_or_default());
        let reserved =
            settings.reserved_for.map(|namespace| KeptFor { namespace, share: None, by: KeptBy::Reservation });
        let kept_for = gpu.kept_for.clone().or(reserved);
        let is_open =
            is_admitted && !cordoned && kept_for.as_ref().is_none_or(|kept| Some(kept.namespace.as_str()) == namespace);
        let node = node.into();
        self.gpus.push(GpuRow {
            node,
            index,
            uuid,
            model,
            health,
            message,
            mode,
            shareable_gib,
            free_gib,
            available_gib: if is_open { free_gib } else { 0 },
            cordoned,
            draining: settings.drain,
            kept_for,
            external_gib,
            contexts,
            max_contexts,
            utilization_percent,
            recent_faults,
            faults_repeat,
            segments,
        });
    }

    /// For someone with rights in a namespace only. A share's status has figures for its first pods, and `pods` names
    /// the rest.
    pub fn of_shares(shares: &[GpuShare], pods: Listed<Pod>) -> Self {
        let mut report = Self::default();
        report.notes.push("The GPUs are left out, since you may not list GpuNodes.".into());
        for (share, status) in shares.iter().filter_map(|share| Some((share, share.status.as_ref()?))) {
            let (namespace, name) = (share.namespace().unwrap_or_default(), share.metadata.name.clone());
            report.pods.extend(status.pods.iter().cloned().map(|entry| ContainerRow {
                namespace: namespace.clone(),
                pod: entry.name,
                container: entry.container,
                share: name.clone(),
                node: entry.node,
                gpu: Some(entry.gpu),
                used_mib: Some(entry.used_mib),
                peak_mib: Some(entry.peak_mib),
                limit_gib: Some(entry.limit_gib),
                suggested_gib: suggested_gib(entry.peak_mib),
                compute_limit_percent: entry.compute_limit_percent,
                compute_burst: entry.compute_burst,
                busy_percent: entry.busy_percent,
                mps: Some(entry.mps),
                ..ContainerRow::default()
            }));
            report.waiting.extend(status.waiting.iter().cloned().map(|entry| WaitingRow {
                namespace: namespace.clone(),
                pod: entry.name,
                share: name.clone(),
                node: entry.node,
                reason: entry.reason,
                message: entry.message,
            }));
        }
        report.add_unlisted(&pods.unwrap_or_default());
        report
    }

    fn add_unlisted(&mut self, pods: &[Pod]) {
        let running = self.pods.iter().map(|entry| (entry.namespace.clone(), entry.pod.clone()));
        let listed: HashSet<_> =
            running.chain(self.waiting.iter().map(|entry| (entry.namespace.clone(), entry.pod.clone()))).collect();
        for pod in pods.iter().filter(|pod| !listed.contains(&(pod.namespace().unwrap_or_default(), pod.name_any()))) {
            if let Some(entry) = waiting(pod) {
                self.waiting.push(entry);
                continue;
            }
            // An init container and those after it use the same memory in turn.
            let init = pod::running_share_init(pod);
            let holds_it = |container: &Container| match init {
                Some(init) => init.name == container.name,
                None => !pod::is_plain_init(pod, container),
            };
            let shared = pod::requests(pod, MEMORY_RESOURCE)
                .filter(|(container, _)| holds_it(container))
                .map(|(container, gib)| (container, Some(gib)));
            let whole = pod::containers(pod).filter(|container| pods::asks_for_whole_gpu(container));
            self.pods.extend(shared.chain(whole.map(|container| (container, None))).map(|(container, limit_gib)| {
                ContainerRow {
                    namespace: pod.namespace().unwrap_or_default(),
                    pod: pod.name_any(),
                    container: container.name.clone(),
                    share: pods::share(pod),
                    node: pods::node(pod).unwrap_or_default().into(),
                    limit_gib,
                    ..ContainerRow::default()
                }
            }));
        }
    }

    /// Leaves out the pods of other nodes.
    pub fn retain_node(&mut self, node: Option<&str>) {
        let Some(node) = node else { return };
        self.pods.retain(|entry| entry.node == node);
        self.waiting.retain(|entry| entry.node.as_ref().is_none_or(|own| own == node));
    }
}

fn waiting(pod: &Pod) -> Option<WaitingRow> {
    let WaitingState { reason, message } =
        pods::waiting_state(pod).filter(|_| pod::running_share_init(pod).is_none())?;
    let (namespace, node) = (pod.namespace()?, pods::node(pod).map(String::from));
    Some(WaitingRow { namespace, pod: pod.name_any(), share: pods::share(pod), node, reason, message })
}

#[cfg(test)]
mod tests {
    use gpushare_api::{
        GpuShareSpec,
        share_status::{GpuShareStatus, RunningPod},
    };
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_suggestion_leaves_a_tenth_to_spare() {
        assert_eq!(
            [0, 32, 931, 960, 3584, 4096].map(suggested_gib),
            [None, Some(1), Some(1), Some(2), Some(4), Some(5)]
        );
    }

    #[test]
    fn a_pod_whose_init_container_uses_the_share_has_one_row_and_is_not_waiting() {
        let sharing = |name| json!([{"name": name, "resources": {"limits": {MEMORY_RESOURCE: "3"}}}]);
        for (phase, state, shown) in [("Pending", json!({"running": {}}), "build"), ("Running", json!({}), "model")] {
            let pod = json!({
                "metadata": {"name": "p", "namespace": "team"},
                "spec": {"nodeName": "n", "initContainers": sharing("build"), "containers": sharing("model")},
                "status": {"phase": phase, "initContainerStatuses": [{"name": "build", "state": state}]},
            });
            let report = Overview::of_shares(&[], Ok(vec![from_value(pod).unwrap()]));
            assert_eq!(Vec::from_iter(report.pods.iter().map(|row| row.container.as_str())), [shown]);
            assert!(report.waiting.is_empty());
        }
    }

    #[test]
    fn nodes_that_have_only_a_spec_share_one_note() {
        let nodes = ["a", "b", "c"].map(|name| GpuNode::new(name, Default::default()));
        for (count, words) in [(1, "a takes no pods"), (3, "a and 2 more take no pods")] {
            let notes = Overview::of_nodes(&nodes[..count], Ok(Vec::new()), None).notes;
            assert!(matches!(&notes[..], [note] if note.starts_with(words)), "{notes:?}");
        }
    }

    #[test]
    fn only_the_view_of_all_nodes_says_that_none_offers_gpus() {
        let disabled = GpuNode::new("a", Default::default());
        let serving = GpuNode { status: Some(Default::default()), ..GpuNode::new("b", Default::default()) };
        let nodes = [disabled, serving];
        for without_gpus in [&nodes[..0], &nodes[..1]] {
            assert!(note_on_cluster(without_gpus, None).unwrap().starts_with("No node offers GPUs"));
        }
        assert_eq!(note_on_cluster(&nodes[..1], Some("a")), None);
        assert_eq!(note_on_cluster(&nodes, None), None);
    }

    #[test]
    fn a_pod_that_no_status_lists_is_shown_without_figures() {
        let mut share = GpuShare::new("s", GpuShareSpec::of("2Gi".parse().unwrap()));
        share.metadata.namespace = Some("team".into());
        let listed = RunningPod { name: "listed".into(), limit_gib: 2, used_mib: 512, ..RunningPod::default() };
        share.status = Some(GpuShareStatus { pods: vec![listed], ..GpuShareStatus::default() });
        let pods = [("listed", Some("n")), ("direct", Some("n")), ("queued", None)].map(|(name, node)| {
            let containers = json!([{"name": "c", "resources": {"limits": {MEMORY_RESOURCE: "3"}}}]);
            let (metadata, spec) =
                (json!({"name": name, "namespace": "team"}), json!({"nodeName": node, "containers": containers}));
            from_value(json!({"metadata": metadata, "spec": spec, "status": {"phase": "Running"}})).unwrap()
        });
        let report = Overview::of_shares(&[share], Ok(pods.into()));
        let rows: Vec<_> = report.pods.iter().map(|row| (row.pod.as_str(), row.limit_gib, row.used_mib)).collect();
        assert_eq!(rows, [("listed", Some(2), Some(512)), ("direct", Some(3), None)]);
        assert_eq!(report.waiting[0].pod, "queued");
    }
}
