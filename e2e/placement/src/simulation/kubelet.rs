//! A simulated kubelet with the real allocator as its device plugin. It knows the true allocations, and checks the
//! invariants against them.

use anyhow::{Context, Result, ensure};
use gpushare_api::{
    GpuNode,
    names::{MEMORY_RESOURCE, WHOLE_RESOURCE},
    node::{Gpu, Health, Tenant},
    pod,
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
    pub allocations: Vec<Allocation>,
    /// The names and UIDs of the admitted pods whose status has yet to say so.
    pub unreported: Vec<(String, String)>,
}

impl Kubelet {
    pub fn new(name: &str, gpus: &[(&str, u32)]) -> Self {
        let (node, mut gpu_node) = objects::node(name, gpus);
        objects::gpus(&mut gpu_node).iter_mut().for_each(|gpu| gpu.max_contexts = CONTEXTS);
        Self { name: name.into(), node, gpu_node, allocations: Vec::new(), unreported: Vec::new() }
    }

    pub fn gpus(&self) -> &[Gpu] {
        self.gpu_node.status.as_ref().map_or(&[], |status| &status.gpus)
    }

    pub fn set_health(&mut self, index: usize, health: Health) {
        objects::gpus(&mut self.gpu_node)[index].health = health;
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
            }
        };
        self.gpus().iter().map(|gpu| (gpu.uuid.clone(), card(gpu))).collect()
    }

    /// As the real one, it tells the allocator one container's amount at a time, and nothing of the pod.
    pub fn admit(&mut self, pod: &Pod, store: &Store) -> Result<()> {
        let (uid, request, live) = (uid_of(pod), GpuRequest::of(pod, WHOLE_RESOURCE), store.on(&self.name));
        let was_deleted = !live.iter().any(|other| uid_of(other) == uid);
        for container in pod::containers(pod) {
            let (gib, count) = (pod::amount(container, MEMORY_RESOURCE), pod::amount(container, WHOLE_RESOURCE));
            let cards = self.cards(count > 0);
            let chosen = match count {
                0 => choose::shared(&cards, live, gib).map(|gpu| vec![gpu]),
                _ => choose::whole(&cards, live, WHOLE_RESOURCE, count),
            };
            if was_deleted && chosen.is_none() {
                break;
            }
            for gpu in chosen.with_context(|| format!("{uid} failed admission on {}", self.name))? {
                ensure!(
                    was_deleted || pod::planned_gpus(pod).any(|planned| planned == gpu),
                    "{uid} got {gpu}, not as planned"
                );
                let gib = (count == 0).then_some(gib);
                self.allocations.push(Allocation {
                    uid: uid.into(),
                    gpu: gpu.into(),
                    gib,
                    request: request.clone(),
                    was_deleted,
                });
            }
        }
        self.unreported.push((pod.name_any(), uid.into()));
        self.gpus().iter().try_for_each(|gpu| self.check(gpu))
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
            ensure!(
                !request.isolated || real().all(|other| other.request.share == request.share),
                "{uid} is not isolated"
            );
        }
        Ok(())
    }

    /// Whether the request could start here now, worked out from the true allocations and without placement's code.
    pub fn has_room(&self, request: &GpuRequest, pinned_gpu: Option<&str>) -> bool {
        let usable = || self.gpus().iter().filter(|gpu| gpu.health == Health::Healthy && is_model_for(gpu, request));
        let is_empty = |gpu: &&Gpu| self.on(gpu).next().is_none();
        let empty = usable().filter(is_empty).count() as u32;
        let takes_share = |gpu: &Gpu| {
            self.on(gpu).map(|held| held.gib.unwrap_or(gpu.shareable_gib)).sum::<u32>() + request.gib
                <= gpu.shareable_gib
                && self.on(gpu).count() + request.sizes.len() <= CONTEXTS as usize
                && self
                    .on(gpu)
                    .all(|held| held.request.share == request.share || !(held.request.isolated || request.isolated))
                && pinned_gpu.is_none_or(|pinned_gpu| pinned_gpu == gpu.uuid)
                && empty >= request.whole + u32::from(is_empty(&gpu))
        };
        if request.gib == 0 { empty >= request.whole } else { usable().any(takes_share) }
    }
}

fn is_model_for(gpu: &Gpu, request: &GpuRequest) -> bool {
    request.models.is_empty() || request.models.iter().any(|model| model.trim() == gpu.model)
}
