//! One GPU: which pods are assigned to it, whether another pod fits, and how good a choice it is for that pod.

use std::{collections::BTreeMap, sync::Arc};

use gpushare_api::node::Mode;

use crate::{fit_error::FitError, pod_info::PodInfo, request::GpuRequest};

/// A pod's request, with the limits that the rest of the cluster puts on it.
#[derive(Clone, Copy)]
pub struct FitInput<'a> {
    pub request: &'a GpuRequest,
    /// With `placement: SameGpu`, the UUIDs of the GPUs on which the share already has pods.
    pub pinned_gpus: Option<&'a BTreeMap<Arc<str>, u32>>,
    /// The pod's namespace may isolate one more GPU.
    pub may_isolate: bool,
    /// The pod's namespace is within its limit, so a GPU that it has isolated may pass from one of its shares to
    /// another.
    pub may_take_over: bool,
}

/// One pod's part of one GPU.
#[derive(Clone, Debug)]
pub struct Assignment {
    pub pod: Arc<PodInfo>,
    /// None: the whole GPU.
    pub gib: Option<u32>,
    pub contexts: u32,
    /// The device plugin does not let the pod start. It holds its memory, but isolation leaves it out.
    pub blocked: bool,
}

impl Assignment {
    /// Whether it keeps other pods off the GPU by its share's `isolation`.
    pub fn isolates(&self) -> bool {
        self.gib.is_some() && !self.blocked && self.pod.request.is_isolated()
    }
}

#[derive(Clone, Debug, Default)]
pub struct GpuCapacity {
    pub uuid: Arc<str>,
    pub index: u32,
    /// Normalized by [`gpushare_api::gpu_model`]. GPUs of one model share the pointer, so that a model is matched only once.
    pub model: Arc<str>,
    pub shareable: u32,
    /// The part of `shareable` that is lost to processes without a share.
    pub external: u32,
    pub healthy: bool,
    /// It is cordoned or being drained.
    pub cordoned: bool,
    pub reserved_for: Option<Arc<str>>,
    /// By index.
    pub nvlink_peers: Arc<[u32]>,
    /// Its faults repeat, and their cause is not known yet.
    pub faults_repeat: bool,
    /// How deleted pods hold the GPU while the GpuNode still lists them. It cannot change between shared and whole
    /// until they are gone from there.
    pub unreleased_mode: Mode,
    /// A pod holds it whole under a resource that the node no longer offers. Placement may not know that pod.
    pub held_under_former_resource: bool,
    pub assignments: Vec<Assignment>,
    /// The union of the assigned pods' [`GpuRequest::share_bit`]s. It saves reading the pods, which is most of the cost
    /// of a search.
    pub share_bits: u64,
    /// In GiB, as is `shareable`.
    pub free: i64,
    pub contexts_left: i64,
    pub held_whole: bool,
    /// A pod with `isolation` is assigned to it.
    pub isolated: bool,
    /// The first such pod, whose namespace the GPU counts against. [`Self::without`] keeps it even if that pod is
    /// removed.
    pub isolated_by: Option<Arc<PodInfo>>,
}

impl GpuCapacity {
    pub fn add(&mut self, assignment: Assignment) {
        self.free -= i64::from(assignment.gib.unwrap_or(0));
        self.contexts_left -= i64::from(assignment.contexts);
        self.held_whole |= assignment.gib.is_none();
        self.share_bits |= assignment.pod.request.share_bit;
        if assignment.isolates() {
            self.isolated = true;
            self.isolated_by.get_or_insert_with(|| assignment.pod.clone());
        }
        self.assignments.push(assignment);
    }

    /// Keeps every other pod off the GPU, whatever is on it.
    pub(crate) fn hold_for(&mut self, pod: &Arc<PodInfo>) {
        self.add(Assignment { pod: pod.clone(), gib: None, contexts: 0, blocked: false });
    }

    /// The GPU as it will be once the pods for which `is_removed` is true are gone.
    pub fn without(&self, is_removed: impl Fn(&PodInfo) -> bool) -> Self {
        let mut gpu = Self {
            uuid: self.uuid.clone(),
            model: self.model.clone(),
            reserved_for: self.reserved_for.clone(),
            nvlink_peers: self.nvlink_peers.clone(),
            unreleased_mode: Mode::Free,
            assignments: Vec::new(),
            share_bits: 0,
            free: i64::from(self.shareable) - i64::from(self.external),
            contexts_left: self.contexts_left
                + self.assignments.iter().map(|assignment| i64::from(assignment.contexts)).sum::<i64>(),
            held_whole: false,
            isolated: false,
            isolated_by: self.isolated_by.clone(),
            ..*self
        };
        self.assignments
            .iter()
            .filter(|assignment| !is_removed(&assignment.pod))
            .for_each(|assignment| gpu.add(assignment.clone()));
        gpu
    }

    /// A display server or a monitoring agent may take a little of a GPU that is given whole: up to a tenth.
    pub fn takes_whole(&self, request: &GpuRequest) -> bool {
        self.is_empty_for(request) && self.admits(request).is_ok() && 10 * self.external <= self.shareable
    }

    pub fn is_reserved_for(&self, request: &GpuRequest) -> bool {
        self.reserved_for.as_deref() == Some(&request.namespace)
    }

    /// Whether the administrator's settings let the pod onto the GPU.
    pub(crate) fn admits(&self, request: &GpuRequest) -> Result<(), FitError> {
        match &self.reserved_for {
            _ if self.cordoned => Err(FitError::Cordoned),
            Some(namespace) if **namespace != request.namespace => Err(FitError::ReservedForOthers),
            _ => Ok(()),
        }
    }

    pub(crate) fn is_empty_for(&self, request: &GpuRequest) -> bool {
        self.assignments.is_empty()
            && self.healthy
            && self.unreleased_mode != Mode::Shared
            && !self.held_under_former_resource
            && request.accepts(&self.model)
    }

    pub fn takes_share(&self, input: FitInput) -> Result<(), FitError> {
        if input.request.accepts(&self.model) { self.has_room_for(input) } else { Err(FitError::WrongModel) }
    }

    /// Everything that [`Self::takes_share`] checks but the model.
    pub(crate) fn has_room_for(&self, input: FitInput) -> Result<(), FitError> {
        let request = input.request;
        require(self.shareable >= request.gib, FitError::TooSmall)?;
        require(
            input.pinned_gpus.is_none_or(|pinned_gpus| pinned_gpus.contains_key(&self.uuid)),
            FitError::ShareIsElsewhere,
        )?;
        let room = self.has_memory_for(input).and_then(|()| self.keeps_isolation(input));
        // Waiting for room does not help on a GPU that would not take the pod.
        self.admits(request).map_err(|error| if room.is_ok() { error } else { FitError::OffLimits }).and(room)
    }

    fn has_memory_for(&self, input: FitInput) -> Result<(), FitError> {
        let request = input.request;
        let full = |error| if input.pinned_gpus.is_some() { FitError::ShareGpuFull } else { error };
        require(self.healthy, FitError::Unhealthy)?;
        let shareable = !self.held_whole && self.unreleased_mode != Mode::Whole;
        require(shareable && self.free + i64::from(self.external) >= request.gib.into(), full(FitError::NoRoom))?;
        require(self.free >= request.gib.into(), FitError::ExternalMemory)?;
        require(self.contexts_left >= request.contexts.into(), full(FitError::NoContexts))
    }

    fn keeps_isolation(&self, input: FitInput) -> Result<(), FitError> {
        let request = input.request;
        if !request.is_isolated() && !self.isolated {
            return Ok(());
        }
        let pod = request.as_neighbour();
        let others =
            || self.assignments.iter().filter(|other| !other.blocked).map(|other| other.pod.request.as_neighbour());
        require(others().all(|other| pod.tolerates(other)), FitError::NoGpuToItself)?;
        require(others().all(|other| other.tolerates(pod)), FitError::IsolatedByOthers)?;
        let counted = self.isolated_by.as_ref().is_some_and(|owner| owner.request.namespace == request.namespace);
        let is_kept_already = self.isolated || self.is_reserved_for(request);
        require(is_kept_already || input.may_isolate || (counted && input.may_take_over), FitError::IsolationLimit)
    }

    /// The number of assigned pods of the same share.
    pub(crate) fn siblings(&self, request: &GpuRequest) -> usize {
        if self.share_bits & request.share_bit == 0 {
            return 0;
        }
        self.assignments
            .iter()
            .filter(|assignment| request.share.is_some() && assignment.pod.request.share == request.share)
            .count()
    }

    /// For a GPU that takes the pod. The first pod of a `SameGpu` share takes the emptiest GPU and not the fullest, to
    /// leave room for the share's other pods.
    pub(crate) fn rank(&self, request: &GpuRequest, siblings_on_node: usize) -> Rank {
        let siblings = if request.spread { self.siblings(request) } else { 0 };
        let demand = match self.reserved_for.is_some() || self.isolated {
            true => Demand::KeptForThePod,
            false if self.assignments.is_empty() && !request.same_gpu => Demand::Empty,
            false => Demand::InUse,
        };
        match request.same_gpu {
            true => (self.faults_repeat, 0, 0, demand, -self.free),
            false => (self.faults_repeat, siblings, siblings_on_node, demand, self.free),
        }
    }
}

fn require(condition: bool, error: FitError) -> Result<(), FitError> {
    if condition { Ok(()) } else { Err(error) }
}

/// How much other pods could want a GPU, the least first.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum Demand {
    /// No other namespace can use it.
    KeptForThePod,
    #[default]
    InUse,
    /// It could still be given whole.
    Empty,
}

/// The lower, the better, also across nodes: whether the GPU's faults repeat, pods of the same share on the GPU and on
/// the node, the demand for the GPU, and its free GiB. For whole GPUs, the second is the pairs without NVLink, and the
/// last the node's empty GPUs.
pub type Rank = (bool, usize, usize, Demand, i64);
