//! Keeps one of the GPU's MPS contexts for each container that has none. Nothing here does I/O.

use gpushare_api::gpu::MAX_CONTEXTS;

use super::{
    clients::ClientTracker,
    snapshot::Snapshot,
    usage::{Container, OwnedProcess},
};

const ALL: usize = MAX_CONTEXTS as usize;

#[derive(Debug, PartialEq)]
pub enum ContextGrant {
    Granted,
    /// It depends on processes that are starting or exiting.
    Undecided,
    /// A container that has more must give one up first.
    NeedsRoom,
    /// The only contexts left are kept for other containers, and none has more to spare than this one.
    Refused,
}

/// A dead client takes no context, even while its descriptors are held. One that is leaving does not count either.
fn in_use(seen: &Snapshot) -> usize {
    seen.sample.processes.iter().filter(|process| process.through_mps && !seen.releasing.contains(&process.pid)).count()
}

/// The number of containers that have no context.
fn kept(seen: &Snapshot) -> usize {
    seen.shares().filter(|container| container.mps_clients().next().is_none()).count()
}

/// The fewest processes to kill so that every container can have a context: again and again, the newest of the
/// container that has the most. `room_is_wanted` frees one more, for a process that got [`ContextGrant::NeedsRoom`].
pub fn processes_to_kill<'a>(
    seen: &Snapshot<'a>,
    clients: &ClientTracker,
    room_is_wanted: bool,
) -> Vec<(&'a Container<'a>, &'a OwnedProcess)> {
    let wanted = kept(seen) + usize::from(room_is_wanted);
    let excess = (in_use(seen) + wanted).saturating_sub(ALL).min(wanted);
    let mut candidates = Vec::new();
    for container in seen.shares().filter(|_| excess > 0) {
        let mut own: Vec<_> = container.mps_clients().collect();
        own.sort_by_key(|client| clients.order(client.process.pid));
        candidates.extend(own.into_iter().enumerate().skip(1).map(|(older, client)| (older, container, client)));
    }
    candidates.sort_by_key(|(older, _, client)| (*older, clients.order(client.process.pid)));
    candidates.into_iter().rev().take(excess).map(|(_, container, client)| (container, client)).collect()
}

/// Whether one more process of the container may start CUDA.
pub fn grant(seen: &Snapshot, clients: &ClientTracker, asking: &Container) -> ContextGrant {
    let claimed = |container: &Container| container.mps_clients().count() + clients.starting(&container.allocation.id);
    if seen.leaving_clients > 0 && in_use(seen) + seen.leaving_clients >= ALL {
        return ContextGrant::Undecided;
    }
    if claimed(asking) == 0 {
        return if in_use(seen) < ALL { ContextGrant::Granted } else { ContextGrant::Undecided };
    }
    let kept_for_others = kept(seen) - usize::from(asking.mps_clients().next().is_none());
    let promised = |container: &Container| claimed(container).max(1) - container.mps_clients().count();
    if kept_for_others == 0 {
        // It can harm no one. If the contexts run out, MPS refuses it.
        ContextGrant::Granted
    } else if in_use(seen) + kept(seen) >= ALL && asking.mps_clients().next().is_some() {
        let another_has_more = seen.shares().any(|other| other.mps_clients().count() > claimed(asking) + 1);
        if another_has_more { ContextGrant::NeedsRoom } else { ContextGrant::Refused }
    } else if in_use(seen) + seen.shares().map(promised).sum::<usize>() >= ALL {
        ContextGrant::Undecided
    } else {
        ContextGrant::Granted
    }
}
