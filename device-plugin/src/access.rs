//! Keeps pods off a GPU that is cordoned, reserved or isolated. Placement does that for the pods that it binds. Other
//! pods get another GPU if one has room, and are otherwise *blocked*: they hold their devices, and their containers do
//! not start. Nothing here does I/O.

use std::collections::BTreeMap;

use gpushare_api::{
    gpu_settings::GpuSettings,
    isolation::Neighbour,
    node::{KeptBy, KeptFor, Mode},
    share::Isolation,
};
use gpushare_node::gpu::GpuInfo;

use crate::{
    allocation::device_ids,
    state::{ContainerAllocation, State},
};

/// A pod's claim to its GPU, the strongest first.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum Standing {
    /// One of its GPU containers has run. Its containers may always restart.
    #[default]
    Started,
    /// Placement chose this GPU for it, and so did that before any cordon or reservation.
    Planned,
    Unplanned,
}

/// Why a new pod may not join `others` on a GPU with these settings.
pub fn refusal(settings: &GpuSettings, pod: Neighbour, others: &[Neighbour]) -> Option<&'static str> {
    if settings.is_closed() {
        Some("is cordoned")
    } else if !settings.admits(pod.namespace) {
        Some("is reserved for another namespace")
    } else if !others.iter().all(|other| other.tolerates(pod)) {
        Some("is kept for other pods by their share's isolation")
    } else if !others.iter().all(|other| pod.tolerates(*other)) {
        Some("has pods that the isolation of this pod's share does not allow")
    } else {
        None
    }
}

/// Who may use one GPU now.
#[derive(Default)]
pub struct Access<'a> {
    pub settings: GpuSettings,
    /// The pods that run on it or may start, once for each container.
    pub admitted: Vec<Neighbour<'a>>,
    /// The message for each of the others, by its UID.
    pub blocked: BTreeMap<&'a str, String>,
}

impl<'a> Access<'a> {
    /// Of two pods that exclude each other, the one with the stronger [`Standing`] is admitted, and then the older.
    pub fn of(state: &'a State, gpu: &'a GpuInfo) -> Self {
        let standing = |held: &ContainerAllocation| match state.started_pods.contains(&held.pod_uid) {
            true => Standing::Started,
            false => held.standing,
        };
        let mut allocations: Vec<_> = state.allocations_on(&gpu.uuid).collect();
        allocations.sort_by_key(|held| (standing(held), held.created, &held.pod_uid));
        let mut access = Self { settings: state.gpu_settings(gpu.index), ..Self::default() };
        for held in allocations {
            let why = match standing(held) {
                Standing::Started => None,
                Standing::Planned => refusal(&GpuSettings::default(), held.as_neighbour(), &access.admitted),
                Standing::Unplanned => refusal(&access.settings, held.as_neighbour(), &access.admitted),
            };
            match why {
                Some(why) => drop(access.blocked.insert(&held.pod_uid, message(gpu, why, held.standing))),
                None => access.admitted.push(held.as_neighbour()),
            }
        }
        access
    }

    pub fn kept_for(&self) -> Option<KeptFor> {
        let isolated = self.admitted.iter().filter(|pod| pod.isolation != Isolation::None);
        let strictest = isolated.max_by_key(|pod| pod.isolation == Isolation::PerShare);
        let share = strictest.filter(|pod| pod.isolation == Isolation::PerShare).and_then(|pod| pod.share);
        let (namespace, by) = match (self.settings.reserved_for.as_deref(), strictest) {
            (Some(reserved), pod) if pod.is_none_or(|pod| pod.namespace == reserved) => (reserved, KeptBy::Reservation),
            (_, pod) => (pod?.namespace, KeptBy::Isolation),
        };
        Some(KeptFor { namespace: namespace.into(), share: share.map(String::from), by })
    }
}

/// The GPUs of these device IDs, each with the UIDs of the pods that hold the IDs.
fn holders<'a>(state: &'a State, mode: Mode, ids: &'a [String]) -> impl Iterator<Item = (&'a GpuInfo, Vec<&'a str>)> {
    let pipe_dir = device_ids::pipe_dir(ids);
    device_ids::count_by_gpu(ids).into_keys().filter_map(move |uuid| {
        let held = state.allocations_on(uuid).filter(|held| held.mode() == mode && held.pipe_dir == pipe_dir);
        Some((&state.gpu(uuid)?.info, held.map(|held| held.pod_uid.as_str()).collect()))
    })
}

/// Whether [`admit`] knows enough. A share pod's sidecar has already waited until its allocation was known.
pub fn can_decide(state: &State, mode: Mode, ids: &[String]) -> bool {
    holders(state, mode, ids).all(|(gpu, uids)| {
        let settings = state.gpu_settings(gpu.index);
        !uids.is_empty() || (!settings.is_closed() && settings.reserved_for.is_none())
    })
}

/// For a container that is about to start with these devices: the UID of its pod, or why it may not start.
pub fn admit(state: &State, mode: Mode, ids: &[String]) -> Result<Vec<String>, String> {
    let mut admitted = Vec::new();
    for (gpu, uids) in holders(state, mode, ids) {
        let mut blocked = Access::of(state, gpu).blocked;
        for uid in uids {
            blocked.remove(uid).map_or(Ok(()), Err)?;
            admitted.push(uid.to_owned());
        }
    }
    Ok(admitted)
}

fn message(gpu: &GpuInfo, why: &str, standing: Standing) -> String {
    let cure = match standing {
        Standing::Unplanned => "let gpushare's scheduler place it, without a nodeName or schedulerName of its own",
        _ => "it will be placed on another GPU",
    };
    format!("{} {why}, so the pod cannot start on it. Delete the pod and create it again: {cure}", gpu.title())
}

#[cfg(test)]
mod tests {
    use gpushare_api::node::GpuNodeSpec;
    use k8s_openapi::jiff::Timestamp;

    use super::{Standing::*, *};
    use crate::fixtures::{allocation, gpu_info, serving};

    /// `name` is `NAMESPACE-SHARE`.
    fn pod(name: &str, standing: Standing, isolation: Isolation) -> ContainerAllocation {
        let (namespace, share) = name.split_once('-').unwrap();
        let (namespace, share) = (namespace.into(), Some(share.into()));
        ContainerAllocation { namespace, share, standing, isolation, ..allocation(name, Some(1)) }
    }

    fn state(settings: GpuSettings, pods: &[ContainerAllocation]) -> State {
        State { gpu_node_spec: Some(GpuNodeSpec { gpus: vec![settings] }), ..serving(1, pods.to_vec()) }
    }

    fn blocked(state: &State) -> Vec<String> {
        Access::of(state, &gpu_info(0)).blocked.into_keys().map(String::from).collect()
    }

    #[test]
    fn a_cordon_or_a_reservation_blocks_only_new_pods_that_placement_did_not_bind() {
        let pods = [("a-1", Started), ("a-2", Planned), ("a-3", Unplanned), ("b-1", Unplanned)]
            .map(|(name, standing)| pod(name, standing, Isolation::None));
        let mut drained = state(GpuSettings { drain: true, ..GpuSettings::default() }, &pods);
        assert_eq!(blocked(&drained), ["a-3", "b-1"]);
        drained.started_pods.insert("b-1".into());
        assert_eq!(blocked(&drained), ["a-3"], "its status does not show its start yet");
        let reserved = GpuSettings { reserved_for: Some("b".into()), ..GpuSettings::default() };
        assert_eq!(blocked(&state(reserved.clone(), &pods)), ["a-3"]);
        assert_eq!(blocked(&state(GpuSettings { index: 1, ..reserved }, &pods)), [""; 0]);
    }

    #[test]
    fn isolation_holds_both_ways_and_a_blocked_pod_blocks_no_other() {
        let blocked = |pods: &[_]| blocked(&state(GpuSettings::default(), pods));
        let new = |name| pod(name, Unplanned, Isolation::None);
        assert_eq!(blocked(&[pod("a-1", Started, Isolation::PerNamespace), new("a-2"), new("b-1")]), ["b-1"]);
        assert_eq!(blocked(&[pod("a-1", Planned, Isolation::PerShare), new("a-2")]), ["a-2"]);
        let running = pod("b-1", Started, Isolation::None);
        assert_eq!(blocked(&[running, pod("a-1", Planned, Isolation::PerShare), new("c-1")]), ["a-1"]);
        let younger =
            ContainerAllocation { created: Some(Timestamp::MAX), ..pod("a-1", Unplanned, Isolation::PerShare) };
        assert_eq!(blocked(&[younger, new("b-1")]), ["a-1"]);
    }

    #[test]
    fn a_gpu_is_kept_for_the_narrowest_group_that_it_takes() {
        let kept = |reserved: Option<&str>, pods: &[_]| {
            let state = state(GpuSettings { reserved_for: reserved.map(String::from), ..Default::default() }, pods);
            Access::of(&state, &gpu_info(0)).kept_for().map(|kept| (kept.namespace, kept.share, kept.by))
        };
        let [plain, team, alone] =
            [Isolation::None, Isolation::PerNamespace, Isolation::PerShare].map(|kind| [pod("a-1", Started, kind)]);
        assert_eq!(kept(None, &plain), None);
        assert_eq!(kept(Some("b"), &plain), Some(("b".into(), None, KeptBy::Reservation)));
        assert_eq!(kept(Some("b"), &team), Some(("a".into(), None, KeptBy::Isolation)));
        assert_eq!(kept(None, &alone), Some(("a".into(), Some("1".into()), KeptBy::Isolation)));
    }
}
