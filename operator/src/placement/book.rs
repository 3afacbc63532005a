//! One node's page of the ledger: what its Node, its GpuNode and its pods say, and the room that follows.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use gpushare_api::{
    GpuNode,
    compute_limit::Chip,
    names::{ENABLED_LABEL, MEMORY_RESOURCE, SIDECAR_RESOURCE},
    node::{Health, Mode},
};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::{
    claim::{Guest, Stage, words},
    room::{Card, Room, Seat, Sums},
};
use crate::{quantity::millis, watch::Key};

/// What a Node says.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    enabled: bool,
    allocatable: Sums,
}

impl Offer {
    pub fn of(node: &Node, whole_resource: &str) -> Self {
        let allocatable = node.status.as_ref().and_then(|status| status.allocatable.as_ref());
        let amount = |resource| (millis(allocatable, resource).unwrap_or(0) / 1000) as i64;
        let [gib, whole, sidecars] = [MEMORY_RESOURCE, whole_resource, SIDECAR_RESOURCE].map(amount);
        let enabled = node.labels().get(ENABLED_LABEL).is_some_and(|value| value == "true");
        Self { enabled, allocatable: Sums { gib, whole, sidecars } }
    }
}

/// What a GpuNode says, without the figures of use that change all the time.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    open: bool,
    fixed_mode: Option<Mode>,
    gpus: Vec<ReportedGpu>,
}

#[derive(Clone, Debug, PartialEq)]
struct ReportedGpu {
    uuid: Arc<str>,
    model: Arc<str>,
    chip: Chip,
    shareable: u32,
    healthy: bool,
    /// The contexts that the tenants may have among them.
    contexts: i64,
    holds: Vec<Hold>,
}

#[derive(Clone, Debug, PartialEq)]
struct Hold {
    uid: String,
    gib: Option<u32>,
    processes: u32,
}

impl Report {
    pub fn of(node: &GpuNode) -> Self {
        let Some(status) = &node.status else { return Self::default() };
        let mut models: HashMap<&str, Arc<str>> = HashMap::new();
        let gpus = status.gpus.iter().map(|gpu| {
            let holds =
                gpu.tenants.iter().map(|t| Hold { uid: t.pod_uid.clone(), gib: t.limit_gib, processes: t.processes });
            ReportedGpu {
                uuid: gpu.uuid.as_str().into(),
                model: models.entry(&gpu.model).or_insert_with(|| words(&gpu.model).into()).clone(),
                chip: gpu.chip(),
                shareable: gpu.shareable_gib,
                healthy: gpu.health == Health::Healthy,
                contexts: gpu.max_contexts.into(),
                holds: holds.collect(),
            }
        });
        Self { open: status.is_open(), fixed_mode: status.fixed_mode, gpus: gpus.collect() }
    }
}

#[derive(Debug, Default)]
pub struct Book {
    pub offer: Offer,
    pub report: Report,
    /// The pods whose [`Guest::home`] is this node.
    pub guests: BTreeMap<Key, Arc<Guest>>,
    pub room: Room,
    /// The waiting pods for which room is kept, the highest priority first.
    pub nominees: Vec<Arc<Guest>>,
    /// The ledger's, when this last changed.
    pub revision: u64,
}

impl Book {
    pub fn is_blank(&self) -> bool {
        self.guests.is_empty() && self.offer == Offer::default() && self.report == Report::default()
    }

    pub fn chip(&self, uuid: &str) -> Option<Chip> {
        self.report.gpus.iter().find(|gpu| *gpu.uuid == *uuid).map(|gpu| gpu.chip)
    }

    /// Works out `room` and `nominees` anew. A pod sits where the kubelet put it, and until that is known, on its plan.
    pub fn balance(&mut self) {
        let (mut nominees, residents): (Vec<_>, Vec<_>) =
            self.guests.values().cloned().partition(|guest| guest.stage == Stage::Waiting);
        nominees.sort_by_key(|guest| std::cmp::Reverse(guest.claim.priority));
        let Report { open, fixed_mode, gpus } = &self.report;
        let mut room = Room {
            cards: gpus.iter().map(empty_card).collect(),
            enabled: self.offer.enabled,
            open: *open,
            fixed_mode: *fixed_mode,
            unsettled: false,
            left: self.offer.allocatable,
        };
        let mut holds: HashMap<&str, Vec<(usize, &Hold)>> = HashMap::new();
        for (index, gpu) in gpus.iter().enumerate() {
            gpu.holds.iter().for_each(|hold| holds.entry(&hold.uid).or_default().push((index, hold)));
        }
        for guest in &residents {
            // The kubelet's record names pods without their UIDs, so until a pod is admitted it may show a namesake.
            let is_known = guest.stage == Stage::Allocated || guest.plan.is_empty();
            let own = if is_known { holds.remove(guest.uid.as_str()) } else { None };
            seat(&mut room, guest, &own.unwrap_or_default());
        }
        for (index, hold) in holds.into_values().flatten() {
            room.cards[index].lingering = if hold.gib.is_some() { Mode::Shared } else { Mode::Whole };
        }
        (self.room, self.nominees) = (room, nominees);
    }

    /// The bind rule. The kubelet tells the plugin a size and never a pod, so the containers of one size that it has
    /// yet to allocate must all aim at one GPU, and only one pod at a time may await whole GPUs.
    pub fn is_clear_for(&self, guest: &Guest) -> bool {
        let mut pending = self.guests.values().filter(|other| matches!(other.stage, Stage::Sent | Stage::Unallocated));
        !pending.any(|other| {
            let same_size = other.claim.sizes.iter().any(|size| guest.claim.sizes.contains(size));
            let elsewhere = self.room.cards.len() > 1 && other.shared_gpu() != guest.shared_gpu();
            (same_size && elsewhere) || (other.claim.whole > 0 && guest.claim.whole > 0)
        })
    }
}

fn empty_card(gpu: &ReportedGpu) -> Card {
    Card {
        uuid: gpu.uuid.clone(),
        model: gpu.model.clone(),
        shareable: gpu.shareable,
        healthy: gpu.healthy,
        free: gpu.shareable.into(),
        contexts_left: gpu.contexts,
        ..Card::default()
    }
}

/// A share container counts as one context before it has a process, since it is there to start one.
fn seat(room: &mut Room, guest: &Arc<Guest>, holds: &[(usize, &Hold)]) {
    let claim = &guest.claim;
    room.left.add(-1, claim);
    let (mut gib, mut containers, mut whole) = (claim.gib, claim.sizes.len() as u32, claim.whole);
    let mut seats: Vec<(usize, Option<u32>, u32)> = Vec::new();
    for (index, hold) in holds {
        seats.push((*index, hold.gib, hold.processes.max(1)));
        match hold.gib {
            Some(held) => (gib, containers) = (gib.saturating_sub(held), containers.saturating_sub(1)),
            None => whole = whole.saturating_sub(1),
        }
    }
    let find = |uuid: &String| room.cards.iter().position(|card| *card.uuid == **uuid);
    let only = (room.cards.len() == 1).then_some(0);
    if let Some(index) = guest.shared_gpu().and_then(find).or(only).filter(|_| gib > 0) {
        seats.push((index, Some(std::mem::take(&mut gib)), containers));
    }
    for index in guest.whole_gpus().filter_map(find).chain(only) {
        if whole > 0 && !seats.iter().any(|seat| seat.0 == index) {
            seats.push((index, None, 0));
            whole -= 1;
        }
    }
    // A planned GPU that the node no longer has takes no room on the others.
    room.unsettled |= (gib > 0 || whole > 0) && guest.plan.is_empty();
    for (index, gib, contexts) in seats {
        room.cards[index].add(Seat { guest: guest.clone(), gib, contexts });
    }
}
