//! How much room a share could get on the cluster's GPUs.
//!
//! [`Capacity`] counts GPUs that are alike once, so the answer for one share costs little however many GPUs there are.

use std::collections::{BTreeMap, HashMap};

use gpushare_api::{
    GpuShareSpec, gpu_model,
    node::{Gpu, GpuNodeStatus, Health, KeptBy, KeptFor, Mode},
    share::{Isolation, Placement},
    share_status::{IsolatedGpus, MemoryQuota, RoomLimit},
};

use crate::watch::Key;

/// What one GPU could give to new pods, and to whom.
#[derive(Debug, PartialEq)]
pub struct GpuOffer {
    pub index: u32,
    model: String,
    shareable_gib: u32,
    free: Free,
    cordoned: bool,
    kept_for: Option<KeptFor>,
    users: Users,
}

#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
struct Free {
    gib: u32,
    /// At most `gib`, since a container needs one of each.
    contexts: u32,
}

/// Whose containers are on a GPU. One that may not start there does not count.
#[derive(Debug, PartialEq)]
enum Users {
    None,
    Share(Key),
    Namespace(String),
    Several,
}

impl Users {
    fn of(gpu: &Gpu) -> Self {
        let tenants = || gpu.tenants.iter().filter(|tenant| tenant.blocked.is_none());
        let Some(first) = tenants().next() else { return Self::None };
        match &first.share {
            _ if tenants().any(|tenant| tenant.namespace != first.namespace) => Self::Several,
            Some(share) if tenants().all(|tenant| tenant.share == first.share) => {
                Self::Share(Key::new(&first.namespace, share))
            }
            _ => Self::Namespace(first.namespace.clone()),
        }
    }

    fn namespace(&self) -> Option<&String> {
        match self {
            Self::Share(Key { namespace, .. }) | Self::Namespace(namespace) => Some(namespace),
            Self::None | Self::Several => None,
        }
    }
}

impl GpuOffer {
    pub fn of(node: &GpuNodeStatus, gpu: &Gpu) -> Self {
        let contexts = gpu.max_contexts.saturating_sub(gpu.contexts).min(gpu.free_gib);
        let takes_pods = node.is_open() && gpu.health == Health::Healthy && gpu.mode != Mode::Whole && !gpu.cordoned;
        Self {
            index: gpu.index,
            model: gpu.model.clone(),
            shareable_gib: gpu.shareable_gib,
            free: if takes_pods && contexts > 0 { Free { gib: gpu.free_gib, contexts } } else { Free::default() },
            cordoned: gpu.cordoned,
            kept_for: gpu.kept_for.clone(),
            users: Users::of(gpu),
        }
    }
}

/// Every GPU that can be shared.
#[derive(Debug, Default)]
pub struct Capacity {
    models: BTreeMap<String, ModelGpus>,
    /// The number of GPUs that each namespace keeps by isolation.
    isolated: HashMap<String, u32>,
}

#[derive(Debug, Default)]
struct ModelGpus {
    normalized: String,
    /// Its `possible` leaves out every reserved GPU.
    largest: LargestGib,
    /// The GPUs that are kept for no one, and how many are alike.
    empty: BTreeMap<Free, u32>,
    occupied: BTreeMap<Free, u32>,
    namespaces: HashMap<String, NamespaceGpus>,
}

/// The GPUs that are kept for one namespace, or that only it uses.
#[derive(Debug, Default)]
struct NamespaceGpus {
    largest_reserved: u32,
    /// For a share with each isolation.
    gpus: HashMap<Isolation, OwnGpus>,
}

#[derive(Debug, Default)]
struct OwnGpus {
    any_share: AlikeGpus,
    one_share: HashMap<String, AlikeGpus>,
}

/// How many GPUs have that much free, and are kept already or not.
type AlikeGpus = BTreeMap<(Free, bool), u32>;

impl NamespaceGpus {
    fn add(&mut self, namespace: &str, gpu: &GpuOffer, free: Free) {
        let (is_kept, kept_share) =
            (gpu.kept_for.is_some(), gpu.kept_for.as_ref().and_then(|kept| kept.share.as_ref()));
        let mut offer = |isolation, share: Option<&String>| {
            let own = self.gpus.entry(isolation).or_default();
            let alike = match share {
                Some(share) => own.one_share.entry(share.clone()).or_default(),
                None => &mut own.any_share,
            };
            *alike.entry((free, is_kept)).or_default() += 1;
        };
        // One that is not kept is among the model's occupied ones, which any share without isolation may use.
        if is_kept {
            offer(Isolation::None, kept_share);
        }
        if gpu.users != Users::None && gpu.users.namespace().is_none_or(|user| user != namespace) {
            return;
        }
        offer(Isolation::PerNamespace, kept_share);
        match &gpu.users {
            Users::None => offer(Isolation::PerShare, kept_share),
            Users::Share(user) => offer(Isolation::PerShare, Some(&user.name)),
            Users::Namespace(_) | Users::Several => {}
        }
    }
}

/// The shareable memory of the largest GPU, among ever fewer of them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LargestGib {
    pub any: u32,
    pub uncordoned: u32,
    /// Of those that are neither cordoned nor reserved for another namespace.
    pub possible: u32,
}

impl LargestGib {
    fn or(self, other: Self) -> Self {
        Self {
            any: self.any.max(other.any),
            uncordoned: self.uncordoned.max(other.uncordoned),
            possible: self.possible.max(other.possible),
        }
    }
}

pub struct RoomInput<'a> {
    pub share: &'a Key,
    pub spec: &'a GpuShareSpec,
    /// How many containers of one pod hold the share at once.
    pub containers: u32,
    /// The GPU of one of the share's pods, and whether its Node is schedulable.
    pub current_gpu: Option<(&'a GpuOffer, bool)>,
    pub quota: Option<MemoryQuota>,
    pub max_isolated_gpus: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Room {
    pub has_gpus: bool,
    /// `None` if no GPU is of a model that the share allows.
    pub largest: Option<LargestGib>,
    /// A model that would be large enough, and that the share's `gpuModels` rules out.
    pub excluded_model: Option<String>,
    pub pod_gib: u32,
    pub free_gib: u32,
    pub pods: u32,
    pub limit: RoomLimit,
    pub quota: Option<MemoryQuota>,
    pub isolated_gpus: Option<IsolatedGpus>,
}

/// GPUs that are alike, and that a share may use.
struct Candidates {
    free: Free,
    count: u32,
    /// Each would count against the namespace's limit of isolated GPUs.
    newly_isolated: bool,
}

impl Capacity {
    /// Each GPU comes with whether its Node is schedulable.
    pub fn of<'a>(gpus: impl IntoIterator<Item = (&'a GpuOffer, bool)>) -> Self {
        let mut capacity = Self::default();
        gpus.into_iter().for_each(|(gpu, is_schedulable)| capacity.add(gpu, is_schedulable));
        capacity
    }

    fn add(&mut self, gpu: &GpuOffer, is_schedulable: bool) {
        let free = if is_schedulable { gpu.free } else { Free::default() };
        let model = self
            .models
            .entry(gpu.model.clone())
            .or_insert_with(|| ModelGpus { normalized: gpu_model::normalize(&gpu.model), ..ModelGpus::default() });
        let kept = gpu.kept_for.as_ref();
        let is_kept_by = |by| kept.is_some_and(|kept| kept.by == by);
        let (is_reserved, is_isolated) = (is_kept_by(KeptBy::Reservation), is_kept_by(KeptBy::Isolation));
        let uncordoned = if gpu.cordoned { 0 } else { gpu.shareable_gib };
        let possible = if is_reserved { 0 } else { uncordoned };
        model.largest = model.largest.or(LargestGib { any: gpu.shareable_gib, uncordoned, possible });
        if kept.is_none() {
            let alike = if gpu.users == Users::None { &mut model.empty } else { &mut model.occupied };
            *alike.entry(free).or_default() += 1;
        }

        let Some(namespace) = kept.map(|kept| &kept.namespace).or(gpu.users.namespace()) else { return };
        let own = model.namespaces.entry(namespace.clone()).or_default();
        if is_reserved {
            own.largest_reserved = own.largest_reserved.max(uncordoned);
        }
        if is_isolated {
            *self.isolated.entry(namespace.clone()).or_default() += 1;
        }
        own.add(namespace, gpu, free);
    }

    pub fn room(&self, input: RoomInput) -> Room {
        let RoomInput { share, spec, containers, .. } = input;
        let wanted: Vec<_> = spec.gpu_models.iter().map(|model| gpu_model::normalize(model)).collect();
        let (allowed, excluded): (Vec<_>, Vec<_>) =
            self.models.iter().partition(|(_, model)| gpu_model::matches(&wanted, &model.normalized));
        let (isolation, pod_gib) = (spec.isolation.unwrap_or_default(), spec.memory.gib().saturating_mul(containers));
        let same_gpu = spec.placement == Some(Placement::SameGpu);

        let pinned = input.current_gpu.filter(|_| same_gpu).map(|gpu| Self::of([gpu]));
        let models = pinned.as_ref().unwrap_or(self).models.values();
        let mut candidates: Vec<_> = models
            .filter(|model| gpu_model::matches(&wanted, &model.normalized))
            .flat_map(|model| model.candidates(share, isolation))
            .collect();
        let pods_on = |free: Free| (free.gib / pod_gib.max(1)).min(free.contexts / containers.max(1));
        let pods = |candidates: &[Candidates]| {
            let usable = candidates.iter().filter(|gpus| gpus.count > 0);
            match same_gpu {
                true => usable.map(|gpus| pods_on(gpus.free)).max().unwrap_or(0),
                false => usable.map(|gpus| pods_on(gpus.free) * gpus.count).sum(),
            }
        };

        let on_gpus = pods(&candidates);
        let isolated_gpus = (isolation != Isolation::None).then(|| IsolatedGpus {
            used: self.isolated.get(&share.namespace).copied().unwrap_or(0),
            hard: input.max_isolated_gpus,
        });
        if let Some(IsolatedGpus { used, hard: Some(hard) }) = isolated_gpus {
            keep_emptiest(&mut candidates, hard.saturating_sub(used));
        }
        let within_isolation = pods(&candidates);
        let within_quota = input.quota.as_ref().map(|quota| quota.hard_gib.saturating_sub(quota.used_gib));
        let (pods, limit) = match within_quota.map(|gib| gib / pod_gib.max(1)) {
            Some(pods) if pods <= within_isolation => (pods, RoomLimit::Quota),
            _ if within_isolation < on_gpus => (round_down(within_isolation), RoomLimit::IsolatedGpus),
            _ => (round_down(on_gpus), RoomLimit::Gpus),
        };
        let large_enough = excluded.iter().find(|(_, model)| model.largest_for(share).possible >= pod_gib);
        Room {
            has_gpus: !self.models.is_empty(),
            largest: allowed.iter().map(|(_, model)| model.largest_for(share)).reduce(LargestGib::or),
            excluded_model: large_enough.map(|(name, _)| (*name).clone()),
            pod_gib,
            free_gib: candidates.iter().filter(|gpus| gpus.count > 0).map(|gpus| gpus.free.gib).max().unwrap_or(0),
            pods,
            limit,
            quota: input.quota,
            isolated_gpus,
        }
    }
}

impl ModelGpus {
    fn largest_for(&self, share: &Key) -> LargestGib {
        let reserved = self.namespaces.get(&share.namespace).map_or(0, |own| own.largest_reserved);
        LargestGib { possible: self.largest.possible.max(reserved), ..self.largest }
    }

    fn candidates(&self, share: &Key, isolation: Isolation) -> impl Iterator<Item = Candidates> {
        let isolates = isolation != Isolation::None;
        let common = self.empty.iter().chain((!isolates).then_some(&self.occupied).into_iter().flatten());
        let own = self.namespaces.get(&share.namespace).and_then(|own| own.gpus.get(&isolation));
        let own =
            own.into_iter().flat_map(|own| own.one_share.get(&share.name).into_iter().flatten().chain(&own.any_share));
        common
            .map(move |(free, count)| (*free, *count, isolates))
            .chain(own.map(move |((free, is_kept), count)| (*free, *count, isolates && !is_kept)))
            .map(|(free, count, newly_isolated)| Candidates { free, count, newly_isolated })
    }
}

/// Of the GPUs that would be newly isolated, leaves the `most` that have the most free memory.
fn keep_emptiest(candidates: &mut [Candidates], mut most: u32) {
    candidates.sort_by_key(|gpus| gpus.free);
    for gpus in candidates.iter_mut().rev().filter(|gpus| gpus.newly_isolated) {
        gpus.count = gpus.count.min(most);
        most -= gpus.count;
    }
}

/// While there is much room, a pod that starts or ends changes no share's figure, and so causes no write.
fn round_down(pods: u32) -> u32 {
    [100, 50, 20, 10].into_iter().find(|step| *step <= pods).unwrap_or(pods)
}
