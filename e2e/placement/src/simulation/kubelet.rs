//! A simulated kubelet with the real allocator as its device plugin. It knows the true allocations, and checks the
//! invariants against them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use gpushare_api::{
    GpuNode,
    gpu_settings::GpuSettings,
    names::{MEMORY_RESOURCE, WHOLE_RESOURCE},
    node::{Gpu, Health, Tenant},
    pod,
    share::Isolation,
};
use gpushare_device_plugin::allocation::choose::{self, Candidate, Candidates};
use gpushare_operator::placement::request::GpuRequest;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use super::store::{Store, uid_of};
use crate::objects;

/// Few, so that they run out before the memory does.
const CONTEXTS: u32 = 6;

pub struct Allocation {
    pub uid: String,
    pub gpu: String,
    /// None: all of it.
    pub gib: Option<u32>,
    pub request: GpuRequest,
    /// Its pod was deleted before the kubelet admitted it, so the invariants about pods do not apply.
    pub was_deleted: bool,
}

pub struct Kubelet {
    pub name: String,
    pub node: Node,
    gpu_node: GpuNode,
    /// By the GPU's index: how many pods had been created when its settings last changed.
    settings_since: BTreeMap<u32, u32>,
    pub allocations: Vec<Allocation>,
    /// The names and UIDs of the admitted pods whose status has yet to say so.
    pub unreported: Vec<(String, String)>,
}

impl Kubelet {
    pub fn new(name: &str, gpus: &[(&str, u32)]) -> Self {
        let (node, mut gpu_node) = objects::node(name, gpus);
        objects::gpus(&mut gpu_node).iter_mut().for_each(|gpu| gpu.max_contexts = CONTEXTS);
        Self {
            name: name.into(),
            node,
            gpu_node,
            settings_since: BTreeMap::new(),
            allocations: Vec::new(),
            unreported: Vec::new(),
        }
    }

    pub fn gpus(&self) -> &[Gpu] {
        self.gpu_node.status.as_ref().map_or(&[], |status| &status.gpus)
    }

    pub fn set_health(&mut self, index: usize, health: Health) {
        objects::gpus(&mut self.gpu_node)[index].health = health;
    }

    pub fn set_settings(&mut self, settings: GpuSettings, pods_created: u32) {
        self.settings_since.insert(settings.index, pods_created);
        self.gpu_node.spec.gpus.retain(|old| old.index != settings.index);
        self.gpu_node.spec.gpus.push(settings);
    }

    fn takes(&self, gpu: &Gpu, request: &GpuRequest) -> bool {
        let GpuSettings { cordoned, drain, reserved_for, .. } = self.gpu_node.spec.gpu(gpu.index);
        !cordoned && !drain && reserved_for.is_none_or(|namespace| namespace == request.namespace)
    }

    pub fn on<'a>(&'a self, gpu: &'a Gpu) -> impl Iterator<Item = &'a Allocation> {
        self.allocations.iter().filter(|held| held.gpu == gpu.uuid)
    }

    pub fn report(&self) -> GpuNode {
        let mut report = self.gpu_node.clone();
        for gpu in objects::gpus(&mut report) {
            let tenant =
                |held: &Allocation| Tenant { pod_uid: held.uid.clone(), limit_gib: held.gib, ..Tenant::default() };
            gpu.tenants = self.on(gpu).map(tenant).collect();
        }
        report
    }

    fn cards(&self, whole: bool) -> Candidates {
        let card = |gpu| {
            let same_way = self.on(gpu).filter(|held| held.gib.is_none() == whole);
            Candidate {
                available: if whole { 1 } else { gpu.shareable_gib }
                    - same_way.map(|h| h.gib.unwrap_or(1)).sum::<u32>(),
                in_other_mode: self.on(gpu).any(|held| held.gib.is_none() != whole),
                healthy: gpu.health == Health::Healthy,
                model: gpu.model.clone(),
                ..Candidate::default()
            }
        };
        self.gpus().iter().map(|gpu| (gpu.uuid.clone(), card(gpu))).collect()
    }

    /// As the real one, it tells the allocator one container's amount at a time, and nothing of the pod.
    pub fn admit(&mut self, pod: &Pod, store: &Store) -> Result<()> {
        let (uid, request, live) = (uid_of(pod), GpuRequest::of(pod, WHOLE_RESOURCE), store.on(&self.name));
        let was_deleted = !live.iter().any(|other| uid_of(other) == uid);
        // The devices that an init container has passed on.
        let mut reusable: Vec<Allocation> = Vec::new();
        for container in pod::containers(pod) {
            let (gib, count) = (pod::amount(container, MEMORY_RESOURCE), pod::amount(container, WHOLE_RESOURCE));
            if reusable.first().is_some_and(|held| held.gib.unwrap_or(1) == gib + count) {
                self.allocations.append(&mut reusable);
                continue;
            }
            let cards = self.cards(count > 0);
            let chosen = match count {
                0 => choose::shared(&cards, live, gib).map(|gpu| vec![gpu]),
                _ => choose::whole(&cards, live, WHOLE_RESOURCE, count),
            };
            if was_deleted && chosen.is_none() {
                break;
            }
            let chosen = chosen.with_context(|| format!("{uid} failed admission on {}", self.name))?;
            let gpus: Vec<_> = self.gpus().iter().filter(|gpu| chosen.contains(&gpu.uuid.as_str())).collect();
            if !was_deleted {
                ensure!(
                    reusable.iter().all(|held| chosen.contains(&held.gpu.as_str())),
                    "{uid} left its init container's GPU"
                );
                self.check_choice(pod, &request, &gpus)?;
            }
            let allocation = |gpu: &&str| Allocation {
                uid: uid.into(),
                gpu: (*gpu).into(),
                gib: (count == 0).then_some(gib),
                request: request.clone(),
                was_deleted,
            };
            reusable = chosen.iter().map(allocation).collect();
            if !pod::is_plain_init(pod, container) {
                self.allocations.append(&mut reusable);
            }
        }
        self.unreported.push((pod.name_any(), uid.into()));
        self.gpus().iter().try_for_each(|gpu| self.check(gpu))
    }

    /// `gpus` are one container's.
    fn check_choice(&self, pod: &Pod, request: &GpuRequest, gpus: &[&Gpu]) -> Result<()> {
        let uid = uid_of(pod);
        let number: u32 = uid.trim_start_matches("uid-").parse()?;
        for gpu @ Gpu { uuid, .. } in gpus {
            ensure!(pod::planned_gpus(pod).any(|planned| planned == uuid), "{uid} got {uuid}, not as planned");
            let may_predate_settings = self.settings_since.get(&gpu.index).is_none_or(|since| number <= *since);
            ensure!(
                may_predate_settings || self.takes(gpu, request),
                "{uid} got {uuid}, which is cordoned or reserved"
            );
            ensure!(gpu.model == gpus[0].model, "a container of {uid} got two models");
        }
        Ok(())
    }

    pub fn release(&mut self, uid: &str) {
        self.allocations.retain(|held| held.uid != uid);
    }

    fn check(&self, gpu: &Gpu) -> Result<()> {
        let uuid = &gpu.uuid;
        ensure!(self.on(gpu).filter_map(|held| held.gib).sum::<u32>() <= gpu.shareable_gib, "{uuid} is over-committed");
        ensure!(self.on(gpu).count() == 1 || self.on(gpu).all(|held| held.gib.is_some()), "{uuid} is whole and shared");
        let real = || self.on(gpu).filter(|held| !held.was_deleted);
        ensure!(real().count() as u32 <= CONTEXTS, "{uuid} has too few contexts");
        for Allocation { uid, request, .. } in real() {
            ensure!(is_model_for(gpu, request), "{uid} is on the wrong model");
            ensure!(real().all(|other| allows(request, &other.request)), "{uid} is not isolated");
        }
        Ok(())
    }

    /// Whether the request could start here now, worked out from the true allocations and without placement's code.
    pub fn has_room(&self, request: &GpuRequest, pinned_gpu: Option<&str>) -> bool {
        let usable = || {
            self.gpus()
                .iter()
                .filter(|gpu| gpu.health == Health::Healthy && is_model_for(gpu, request) && self.takes(gpu, request))
        };
        let is_empty = |gpu: &&Gpu| self.on(gpu).next().is_none();
        let empty = usable().filter(is_empty).count() as u32;
        let takes_share = |gpu: &Gpu| {
            self.on(gpu).map(|held| held.gib.unwrap_or(gpu.shareable_gib)).sum::<u32>() + request.gib
                <= gpu.shareable_gib
                && self.on(gpu).count() as u32 + request.contexts <= CONTEXTS
                && self.on(gpu).all(|held| allows(request, &held.request) && allows(&held.request, request))
                && pinned_gpu.is_none_or(|pinned_gpu| pinned_gpu == gpu.uuid)
                && empty >= request.whole + u32::from(is_empty(&gpu))
        };
        // In this workload, a pod with no share has all of its whole GPUs in one container.
        let alike = |gpu: &Gpu| usable().filter(is_empty).filter(|other| other.model == gpu.model).count() as u32;
        if request.gib == 0 { usable().any(|gpu| alike(gpu) >= request.whole) } else { usable().any(takes_share) }
    }
}

fn allows(request: &GpuRequest, other: &GpuRequest) -> bool {
    match request.isolation {
        Isolation::None => true,
        Isolation::PerShare => other.share == request.share,
        Isolation::PerNamespace => other.namespace == request.namespace,
    }
}

fn is_model_for(gpu: &Gpu, request: &GpuRequest) -> bool {
    request.models.is_empty() || request.models.iter().any(|model| model.trim() == gpu.model)
}
