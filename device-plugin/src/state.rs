//! What the plugin knows, and the handles that its tasks share.

use std::collections::{BTreeMap, VecDeque};

use gpushare_api::{
    condition::Verdict,
    node::{Health, Mode, MpsState},
};
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, runtime::reflector::Store};
use tokio::sync::{Notify, watch};

use crate::{allocation::compute_limit, config::Config, gpu::Card};

pub struct Plugin {
    pub config: Config,
    pub client: Client,
    /// This node's pods, a little late.
    pub pods: Store<Pod>,
    pub state: watch::Sender<State>,
    /// Wakes the task that asks the kubelet who holds what.
    pub holdings_stale: Notify,
}

impl Plugin {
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
    /// The node's UID, once it has been seen.
    pub node_uid: Option<String>,
    /// The GpuNode's UID, once it exists.
    pub gpu_node_uid: Option<String>,
    pub fixed_mode: Option<Mode>,
    /// How another plugin shows that it hands out these GPUs.
    pub rival: Option<String>,
    /// For each resource, how many device lists the kubelet is reading.
    pub streams: [usize; 3],
    pub stopping: bool,
    /// Every GPU has been tried, so one that is not among `gpus` cannot be read.
    pub surveyed: bool,
    /// By index.
    pub gpus: BTreeMap<u32, GpuState>,
    /// `None` until the kubelet has been asked.
    pub holdings: Option<Vec<Holding>>,
    /// What has happened to each pod, by UID.
    pub history: BTreeMap<String, VecDeque<String>>,
}

impl State {
    pub fn is_registered(&self) -> bool {
        self.streams.iter().all(|count| *count > 0)
    }

    pub fn holdings(&self) -> &[Holding] {
        self.holdings.as_deref().unwrap_or_default()
    }

    pub fn holdings_on<'a>(&'a self, gpu: &'a str) -> impl Iterator<Item = &'a Holding> {
        self.holdings().iter().filter(move |holding| holding.gpu == gpu)
    }

    pub fn gpu(&self, uuid: &str) -> Option<&GpuState> {
        self.gpus.values().find(|gpu| gpu.card.uuid == uuid)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuState {
    pub card: Card,
    pub health: Health,
    /// Why it is not healthy.
    pub message: Option<String>,
    /// It is known not to work for the pods on it, rather than in doubt.
    pub broken: bool,
    /// The health check has passed since the plugin started.
    pub proven: bool,
    /// The health check has had its first try, or needs none.
    pub checked: bool,
    pub mps: MpsState,
    pub protection: Option<Verdict>,
    pub used_mib: u64,
    pub utilization_percent: Option<u32>,
    pub faults: u64,
    pub usage: BTreeMap<ContainerKey, Usage>,
}

impl GpuState {
    /// How events and logs name the GPU.
    pub fn title(&self) -> String {
        format!("GPU {} ({})", self.card.index, self.card.uuid)
    }
}

/// A pod's UID and the name of one of its containers.
pub type ContainerKey = (String, String);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub used_mib: u64,
    pub peak_mib: u64,
    pub processes: u32,
    pub outside_mps: u32,
    /// Processes ended for taking the container past its share.
    pub kills: u64,
}

/// One container's hold on one GPU, by the kubelet's record.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Holding {
    pub gpu: String,
    pub namespace: String,
    pub pod: String,
    pub pod_uid: String,
    pub container: String,
    /// The runtime's ID of its latest run, once the pod's status has one.
    pub container_id: Option<String>,
    /// `None` for the whole GPU.
    pub gib: Option<u32>,
    pub share: Option<String>,
    pub compute_limit: compute_limit::Source,
    /// The share's `memoryPerProcess`.
    pub process_limit: Option<String>,
    pub low_priority: bool,
}

impl Holding {
    pub fn key(&self) -> ContainerKey {
        (self.pod_uid.clone(), self.container.clone())
    }

    pub fn mode(&self) -> Mode {
        if self.gib.is_some() { Mode::Shared } else { Mode::Whole }
    }
}
