//! Decides when an outdated keeper is replaced. Nothing here does I/O.
//!
//! Stopping a keeper breaks every MPS client on its node, so wherever the facts leave doubt the keeper stays. Keepers
//! follow the rollout of the device plugin, so that a bad release costs the same few nodes for both.

use std::time::{Duration, Instant};

use gpushare_api::{condition::Verdict, names::DRAIN_FLAGS, reason::KeeperReason};

use super::{
    facts::{DaemonPod, NodeFacts},
    settings::Budget,
};

/// How long a new keeper must have run before its GpuNode is believed. The plugin notices a change within a second.
const MIN_READY: Duration = Duration::from_secs(5);

/// The revisions that the installed chart describes.
#[derive(Clone, Debug, PartialEq)]
pub struct Revisions {
    pub keeper: String,
    pub plugin: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rollout {
    pub newest: Revisions,
    /// How many more keepers may be deleted now.
    pub budget_left: usize,
}

impl Rollout {
    pub fn of<'a>(newest: Revisions, budget: Budget, nodes: impl Iterator<Item = &'a NodeFacts>, now: Instant) -> Self {
        let enabled: Vec<_> = nodes.filter(|facts| facts.is_enabled()).collect();
        let unavailable = enabled.iter().filter(|facts| is_unavailable(facts, &newest, now)).count();
        Self { budget_left: budget.of(enabled.len()).saturating_sub(unavailable), newest }
    }

    /// The condition `KeeperUpToDate`. With the reason `Replacing`, the keeper is to be deleted.
    pub fn verdict(&self, facts: &NodeFacts, keeper: &DaemonPod) -> Verdict {
        let plugin_runs = facts.plugins().any(|plugin| plugin.is_running && plugin.revision == self.newest.plugin);
        if keeper.revision == self.newest.keeper {
            Verdict::yes(KeeperReason::UpToDate, "the keeper is the one that the installed chart describes")
        } else if keeper.is_running && facts.has_clients() {
            Verdict::no(
                KeeperReason::WaitingForPods,
                format!(
                    "replacing the keeper would break every GPU process on the node, so it is waiting until the node \
                     has no share pods: to have it now, run `kubectl drain {DRAIN_FLAGS}` on the node"
                ),
            )
        } else if facts.replacing.is_some() || (plugin_runs && self.budget_left > 0) {
            Verdict::no(KeeperReason::Replacing, "the keeper is being replaced")
        } else {
            Verdict::no(
                KeeperReason::WaitingForRollout,
                "the keeper is replaced once this node runs the new device plugin, and fewer than node.maxUnavailable \
                 nodes lack a working new keeper: if this lasts, look for GpuNodes that are not ready",
            )
        }
    }
}

/// Whether the rollout may be why the node does not work. One that is down with an outdated keeper does not count.
fn is_unavailable(facts: &NodeFacts, newest: &Revisions, now: Instant) -> bool {
    let works = facts.keeper_ready_since.is_some_and(|since| now - since >= MIN_READY)
        && facts.gpu_node.as_ref().is_some_and(|gpu_node| gpu_node.is_open);
    match facts.keepers().next() {
        // Wherever the plugin may run, so may the keeper.
        None => facts.plugins().next().is_some(),
        Some((_, keeper)) if keeper.is_terminating || facts.replacing.is_some() => true,
        Some((_, keeper)) => keeper.revision == newest.keeper && !works,
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{
            facts::PodRole::{self, Keeper, MpsClient, Plugin},
            fixtures::{clock, node, running},
        },
        *,
    };

    /// The reason of the first node's keeper at `second`, with a budget of one node.
    fn reason(nodes: &mut [NodeFacts], second: u64) -> &'static str {
        let at = clock();
        nodes.iter_mut().for_each(|facts| facts.observe(at(0)));
        let newest = Revisions { keeper: "new".into(), plugin: "new".into() };
        let rollout = Rollout::of(newest, Budget::Nodes(1), nodes.iter(), at(second));
        rollout.verdict(&nodes[0], nodes[0].keepers().next().unwrap().1).reason
    }

    fn crashing(revision: &str) -> DaemonPod {
        DaemonPod { is_running: false, is_ready: false, ..running(revision) }
    }

    fn with_new_plugin(roles: &[PodRole]) -> NodeFacts {
        node(&[&[Plugin(running("new"))], roles].concat())
    }

    #[test]
    fn a_keeper_is_replaced_only_if_that_breaks_no_pod() {
        let alone = |roles: &[PodRole]| reason(&mut [with_new_plugin(roles)], 9);
        assert_eq!(alone(&[Keeper(running("old"))]), "Replacing");
        assert_eq!(alone(&[Keeper(running("old")), MpsClient]), "WaitingForPods");
        assert_eq!(alone(&[Keeper(crashing("typo")), MpsClient]), "Replacing", "its pods are waiting for a rollback");
        assert_eq!(alone(&[Keeper(running("new"))]), "UpToDate");
    }

    #[test]
    fn a_keeper_waits_until_its_node_runs_the_new_plugin() {
        for plugin in [running("old"), crashing("new")] {
            assert_eq!(reason(&mut [node(&[Plugin(plugin), Keeper(running("old"))])], 9), "WaitingForRollout");
        }
    }

    #[test]
    fn the_next_keeper_waits_until_the_last_one_works() {
        let beside = |other, second| reason(&mut [with_new_plugin(&[Keeper(running("old"))]), other], second);
        let with_keeper = |keeper| with_new_plugin(&[Keeper(keeper)]);
        let mut closed = with_keeper(running("new"));
        closed.gpu_node.as_mut().unwrap().is_open = false;
        for unavailable in [
            NodeFacts { replacing: Some("uid".into()), ..with_keeper(running("old")) },
            with_keeper(DaemonPod { is_terminating: true, ..running("old") }),
            with_new_plugin(&[]),
            with_keeper(crashing("new")),
            closed,
        ] {
            assert_eq!(beside(unavailable.clone(), 999), "WaitingForRollout", "{unavailable:?}");
        }
        assert_eq!(beside(with_keeper(running("new")), 4), "WaitingForRollout");
        assert_eq!(beside(with_keeper(running("new")), 5), "Replacing");
        assert_eq!(beside(with_keeper(crashing("old")), 5), "Replacing");
        assert_eq!(beside(node(&[]), 5), "Replacing", "neither DaemonSet runs there");
    }
}
