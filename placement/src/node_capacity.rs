//! One node's GPUs. Takes a pod's request, and returns the GPUs that it would get, or why there are none.

use std::{collections::BTreeMap, sync::Arc};

use gpushare_api::{
    node::Mode,
    plan::Plan,
    whole_gpus::{self, FreeGpu},
};

use crate::{
    fit_error::FitError,
    gpu_capacity::{Assignment, Demand, FitInput, GpuCapacity, Rank},
    pod_info::PodInfo,
    request::GpuRequest,
};

/// Where a pod goes on a node, by index into [`NodeCapacity::gpus`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fit {
    pub shared: Option<usize>,
    pub whole: Vec<usize>,
    pub rank: Rank,
}

/// Amounts of gpushare's three extended resources.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Resources {
    pub gib: i64,
    pub whole: i64,
    pub sidecars: i64,
}

impl Resources {
    pub fn add(&mut self, times: i64, request: &GpuRequest) {
        self.gib += times * i64::from(request.gib);
        self.whole += times * i64::from(request.whole);
        self.sidecars += times * i64::from(request.sidecars);
    }

    pub fn covers(&self, request: &GpuRequest) -> bool {
        let covers = |left: i64, asked: u32| asked == 0 || left >= asked.into();
        covers(self.gib, request.gib) && covers(self.whole, request.whole) && covers(self.sidecars, request.sidecars)
    }
}

#[derive(Clone, Debug, Default)]
pub struct NodeCapacity {
    pub gpus: Vec<GpuCapacity>,
    /// The node has the label that gives its GPUs to gpushare.
    pub enabled: bool,
    /// The GpuNode is ready, so the node takes new pods.
    pub open: bool,
    pub fixed_mode: Option<Mode>,
    /// A pod that placement did not bind is on the node, and the GpuNode does not yet say on which GPU.
    pub has_unlocated_pod: bool,
    /// The Node's allocatable less its pods' requests. The kubelet fails a pod that this does not cover.
    pub left: Resources,
}

impl NodeCapacity {
    pub fn fit(&self, input: FitInput) -> Result<Fit, FitError> {
        let request = input.request;
        if self.gpus.is_empty() {
            return Err(if self.enabled { FitError::NotServing } else { FitError::NotEnabled });
        }
        if matches!(
            (self.fixed_mode, request.gib, request.whole),
            (Some(Mode::Whole), 1.., _) | (Some(Mode::Shared), _, 1..)
        ) {
            return Err(FitError::FixedMode);
        }
        match self.choose(input) {
            Err(error) if self.open || error < FitError::NotServing => Err(error),
            Ok(_) if self.open && self.has_unlocated_pod => Err(FitError::UnlocatedPod),
            Ok(fit) if self.open && self.left.covers(request) => Ok(fit),
            _ => Err(FitError::NotServing),
        }
    }

    fn choose(&self, input: FitInput) -> Result<Fit, FitError> {
        let request = input.request;
        let mut fit = if request.whole > 0 { self.choose_whole(request)? } else { Fit::default() };
        if request.gib == 0 {
            return Ok(fit);
        }
        let siblings = if request.spread { self.gpus.iter().map(|gpu| gpu.siblings(request)).sum() } else { 0 };
        let mut nearest = FitError::WrongModel;
        let accepted = self.gpus.chunk_by(|a, b| Arc::ptr_eq(&a.model, &b.model)).flat_map(|alike| {
            let accepts = request.accepts(&alike[0].model);
            alike.iter().map(move |gpu| accepts.then_some(gpu))
        });
        for (index, gpu) in accepted.enumerate() {
            let Some(gpu) = gpu.filter(|_| !fit.whole.contains(&index)) else { continue };
            match gpu.has_room_for(input).map(|()| gpu.rank(request, siblings)) {
                Ok(rank) if fit.shared.is_none() || rank < fit.rank => (fit.shared, fit.rank) = (Some(index), rank),
                Ok(_) => {}
                Err(error) => nearest = nearest.max(error),
            }
        }
        if fit.shared.is_some() { Ok(fit) } else { Err(nearest) }
    }

    /// Prefers the GPUs that are reserved for the pod's namespace, and then the smallest. The node with the fewest empty
    /// GPUs ranks best.
    fn choose_whole(&self, request: &GpuRequest) -> Result<Fit, FitError> {
        let mut empty: Vec<_> = (0..self.gpus.len()).filter(|index| self.gpus[*index].takes_whole(request)).collect();
        empty.sort_by_key(|index| (self.gpus[*index].reserved_for.is_none(), self.gpus[*index].shareable));
        let choice = choose_among(empty.iter().map(|index| &self.gpus[*index]), request)
            .filter(|_| self.suitable(request).count() > request.whole as usize || request.gib == 0)
            .ok_or_else(|| self.why_no_whole(request))?;
        let whole: Vec<_> = choice.positions.iter().map(|position| empty[*position]).collect();
        let is_reserved = whole.iter().all(|index| self.gpus[*index].reserved_for.is_some());
        let demand = if is_reserved { Demand::KeptForThePod } else { Demand::InUse };
        Ok(Fit { shared: None, whole, rank: (false, choice.unlinked_pairs, 0, demand, empty.len() as i64) })
    }

    fn suitable<'a>(&'a self, request: &'a GpuRequest) -> impl Iterator<Item = &'a GpuCapacity> {
        self.gpus.iter().filter(|gpu| request.accepts(&gpu.model))
    }

    fn why_no_whole(&self, request: &GpuRequest) -> FitError {
        let suffice = |is_counted: &dyn Fn(&GpuCapacity) -> bool| {
            choose_among(self.suitable(request).filter(|gpu| is_counted(gpu)), request).is_some()
        };
        let is_empty = |gpu: &GpuCapacity| gpu.is_empty_for(request);
        match self.suitable(request).count() {
            0 => FitError::WrongModel,
            all if all < request.whole as usize + usize::from(request.gib > 0) => FitError::TooFewGpus,
            _ if !suffice(&|_| true) => FitError::MixedModels,
            _ if !suffice(&|gpu| gpu.healthy) => FitError::Unhealthy,
            _ if suffice(&|gpu| is_empty(gpu) && gpu.admits(request).is_ok()) => FitError::ExternalMemory,
            _ if suffice(&|gpu| is_empty(gpu) && !gpu.cordoned) => FitError::ReservedForOthers,
            _ if suffice(&is_empty) => FitError::Cordoned,
            _ if !suffice(&|gpu| gpu.admits(request).is_ok()) => FitError::OffLimits,
            _ => FitError::NoWholeGpu,
        }
    }

    pub fn assign(&mut self, pod: &Arc<PodInfo>, fit: &Fit) {
        let request = &pod.request;
        if let Some(index) = fit.shared {
            self.gpus[index].add(Assignment {
                pod: pod.clone(),
                gib: Some(request.gib),
                contexts: request.contexts,
                blocked: false,
            });
        }
        for index in &fit.whole {
            self.gpus[*index].add(Assignment { pod: pod.clone(), gib: None, contexts: 0, blocked: false });
        }
        self.left.add(-1, request);
    }

    /// The capacity as it will be once the pods for which `is_removed` is true are gone.
    pub fn without(&self, is_removed: impl Fn(&PodInfo) -> bool) -> Self {
        let mut left = self.left;
        let removed: BTreeMap<_, _> = self.pods().filter(|pod| is_removed(pod)).map(|pod| (&pod.key, pod)).collect();
        removed.values().for_each(|pod| left.add(1, &pod.request));
        Self { gpus: self.gpus.iter().map(|gpu| gpu.without(&is_removed)).collect(), left, ..*self }
    }

    /// The assigned pods, each once for every GPU that it is on.
    pub fn pods(&self) -> impl Iterator<Item = &Arc<PodInfo>> {
        self.gpus.iter().flat_map(|gpu| &gpu.assignments).map(|assignment| &assignment.pod)
    }

    /// The fit, with UUIDs in place of indexes.
    pub fn plan(&self, fit: &Fit) -> Plan {
        let uuid = |index: &usize| self.gpus[*index].uuid.to_string();
        Plan { shared: fit.shared.as_ref().map(uuid), whole: fit.whole.iter().map(uuid).collect() }
    }

    /// The shareable GiB of the largest GPU whose model the request accepts.
    pub fn largest(&self, request: &GpuRequest) -> u32 {
        self.gpus.iter().filter(|gpu| request.accepts(&gpu.model)).map(|gpu| gpu.shareable).max().unwrap_or(0)
    }
}

fn choose_among<'a>(gpus: impl Iterator<Item = &'a GpuCapacity>, request: &GpuRequest) -> Option<whole_gpus::Choice> {
    let free: Vec<_> =
        gpus.map(|gpu| FreeGpu { index: gpu.index, model: &gpu.model, nvlink_peers: &gpu.nvlink_peers }).collect();
    (free.len() >= request.whole as usize).then(|| whole_gpus::choose(&free, &request.whole_sets))?
}
