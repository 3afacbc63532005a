//! The state that all tasks of the plugin share. A task that changes it wakes those that have subscribed to it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use gpushare_api::{
    gpu_settings::GpuSettings,
    isolation::Neighbour,
    node::{GpuNodeSpec, Health, Mode},
    pod,
    share::Isolation,
};
use gpushare_node::{
    allocation::{Allocation, AllocationId},
    monitor::{GpuStatus, StartGate},
};
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{Client, runtime::reflector::Store};
use tokio::sync::{Mutex, Notify, watch};

use crate::{access::Standing, config::Config, injection};

pub struct Plugin {
    pub config: Config,
    pub client: Client,
    /// A cache of this node's pods.
    pub pods: Store<Pod>,
    pub state: watch::Sender<State>,
    /// Wakes the task that asks the kubelet for the allocations.
    pub allocations_stale: Notify,
    /// By the GPU's UUID.
    pub start_gates: Mutex<BTreeMap<String, StartGate>>,
}

impl Plugin {
    /// False once the pod has finished or was deleted. One that holds a GPU is active even if the watch lacks it.
    pub fn is_active(&self, pod_uid: &str) -> bool {
        let is_unwatched = |held: &ContainerAllocation| held.settings_unknown && held.pod_uid == pod_uid;
        self.state.borrow().allocations().iter().any(is_unwatched)
            || self.pods.find(|pod| pod.metadata.uid.as_deref() == Some(pod_uid) && !pod::has_ended(pod)).is_some()
    }

    /// Changes the state, and wakes its readers only if that made a difference.
    pub fn update<T: PartialEq>(&self, part: impl FnOnce(&mut State) -> &mut T, value: T) {
        self.state.send_if_modified(|state| {
            let old = part(state);
            let differs = *old != value;
            *old = value;
            differs
        });
    }
}

#[derive(Debug, Default)]
pub struct State {
    /// The driver's version, or why there is none. `None` until it has been looked for.
    pub driver: Option<Result<String, String>>,
    /// The latest way in which the driver could reach a container. It stays during a problem, because an error from
    /// `Allocate` fails a pod for good, and a container that cannot be created is tried again.
    pub injection: Option<injection::Plan>,
    /// Why no container could get a GPU now.
    pub injection_problem: Option<String>,
    /// The node's UID, once it has been seen.
    pub node_uid: Option<String>,
    /// Other device plugins have been looked for, with or without the API server.
    pub node_checked: bool,
    /// The allocations have been joined with the API server's pods at least once.
    pub pods_listed: bool,
    /// The GpuNode has said `Ready` for this run of the plugin.
    pub has_served: bool,
    /// The GpuNode's UID, once it exists.
    pub gpu_node_uid: Option<String>,
    /// `None` until it has been read, or the API server has failed to answer.
    pub gpu_node_spec: Option<GpuNodeSpec>,
    pub fixed_mode: Option<Mode>,
    /// The evidence, if any, that another device plugin hands out these GPUs.
    pub other_plugin: Option<String>,
    /// For each resource, the number of `ListAndWatch` streams that the kubelet has open.
    pub open_streams: [usize; 3],
    pub stopping: bool,
    /// NVML has been asked about every GPU, so one that is not in `gpus` is unreadable.
    pub gpus_listed: bool,
    /// By index.
    pub gpus: BTreeMap<u32, GpuStatus>,
    /// The GPUs that the node should have and NVML does not show. They have no monitor.
    pub missing_gpus: Vec<GpuStatus>,
    /// The UUIDs of failed GPUs that an administrator has removed.
    pub removed_gpus: Vec<String>,
    /// `None` until the kubelet has been asked.
    pub allocations: Option<Vec<ContainerAllocation>>,
    /// The UIDs of the pods that this plugin has let start a GPU container. Their status shows that only later.
    pub started_pods: BTreeSet<String>,
    /// The latest events of each pod, by UID, for its sidecar's log.
    pub pod_events: BTreeMap<String, VecDeque<String>>,
}

impl State {
    pub fn is_registered(&self) -> bool {
        self.open_streams.iter().all(|count| *count > 0)
    }

    /// The one way in which GPUs are handed out, if the driver or the node's label allows no other.
    pub fn only_mode(&self) -> Option<Mode> {
        if self.gpus.values().any(|gpu| gpu.info.whole_only) { Some(Mode::Whole) } else { self.fixed_mode }
    }

    pub fn gpu_settings(&self, index: u32) -> GpuSettings {
        self.gpu_node_spec.as_ref().map(|spec| spec.gpu(index)).unwrap_or_default()
    }

    pub fn allocations(&self) -> &[ContainerAllocation] {
        self.allocations.as_deref().unwrap_or_default()
    }

    /// While another plugin hands out the GPUs, the pods that hold them under another resource are its own.
    pub fn allocations_on<'a>(&'a self, gpu: &'a str) -> impl Iterator<Item = &'a ContainerAllocation> {
        let is_ours =
            |allocation: &ContainerAllocation| self.other_plugin.is_none() || allocation.former_resource.is_none();
        self.allocations().iter().filter(move |allocation| allocation.gpu == gpu && is_ours(allocation))
    }

    /// The GPUs that the GpuNode and the metrics show, by index.
    pub fn reported_gpus(&self) -> Vec<&GpuStatus> {
        let is_removed = |gpu: &GpuStatus| {
            let uuid = &gpu.info.uuid;
            gpu.health == Health::Failed && self.removed_gpus.contains(uuid) && self.allocations_on(uuid).count() == 0
        };
        let missing = self.missing_gpus.iter().filter(|gpu| self.gpu(&gpu.info.uuid).is_none());
        let mut gpus: Vec<_> = self.gpus.values().chain(missing).filter(|gpu| !is_removed(gpu)).collect();
        gpus.sort_by_key(|gpu| gpu.info.index);
        gpus
    }

    pub fn gpu(&self, uuid: &str) -> Option<&GpuStatus> {
        self.gpus.values().find(|gpu| gpu.info.uuid == uuid)
    }
}

/// One container's allocation on one GPU, from the kubelet's record and the container's pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContainerAllocation {
    pub gpu: String,
    pub namespace: String,
    pub pod: String,
    pub pod_uid: String,
    pub container: String,
    /// The runtime's ID of its latest run, once the pod's status has one.
    pub container_id: Option<String>,
    /// `None` for the whole GPU.
    pub gib: Option<u32>,
    /// The resource under which it holds a whole GPU, if that is not the one that the plugin offers.
    pub former_resource: Option<String>,
    /// The number of its pipe directory.
    pub pipe_dir: u32,
    /// It has the same devices as another container of its pod, before or after it, and it is that one's turn now.
    pub standby: bool,
    /// Its pod has not been read from the API server, so the fields below have their defaults.
    pub settings_unknown: bool,
    pub share: Option<String>,
    pub isolation: Isolation,
    pub standing: Standing,
    /// When its pod was created.
    pub created: Option<Timestamp>,
    pub compute_limit: LimitSource,
    pub burst: bool,
    /// The share's `memoryPerProcess`.
    pub memory_per_process: Option<String>,
    pub low_priority: bool,
    pub template: Option<String>,
    pub quarantined: bool,
    pub restarts: bool,
}

impl ContainerAllocation {
    pub fn id(&self) -> AllocationId {
        AllocationId { workload: self.pod_uid.clone(), container: self.container.clone() }
    }

    /// The part that a GPU's monitor needs.
    pub fn for_monitor(&self) -> Allocation {
        Allocation {
            id: self.id(),
            container_id: self.container_id.clone(),
            memory_gib: self.gib,
            pipe_dir: self.pipe_dir,
            standby: self.standby,
            unbooked: false,
            template: self.template.clone().unwrap_or_else(|| self.pod_uid.clone()),
            quarantined: self.quarantined,
            restarts: self.restarts,
            burst: self.burst,
        }
    }

    pub fn as_neighbour(&self) -> Neighbour<'_> {
        Neighbour { namespace: &self.namespace, share: self.share.as_deref(), isolation: self.isolation }
    }

    /// Whether both are share containers of one pod that have the same devices.
    pub fn has_same_share(&self, other: &Self) -> bool {
        self.gib.is_some()
            && (&self.pod_uid, &self.gpu, self.pipe_dir, self.gib)
                == (&other.pod_uid, &other.gpu, other.pipe_dir, other.gib)
    }

    pub fn mode(&self) -> Mode {
        if self.gib.is_some() { Mode::Shared } else { Mode::Whole }
    }
}

/// Where a container's compute limit comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LimitSource {
    /// Its pod sets none, so Allocate's applies.
    #[default]
    Default,
    /// Its share asks for `requested`, and admission or placement has made that `percent`.
    Share { requested: u32, percent: u32 },
    /// Its own `env`. `None`: the value is not a whole percentage written in the pod.
    Container(Option<u32>),
}
