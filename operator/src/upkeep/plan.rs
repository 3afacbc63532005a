//! What one node needs done. The end of a keeper ends every MPS client on its node, so all doubt keeps it.

use std::collections::BTreeMap;

use gpushare_api::condition::Verdict;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use crate::watch::Key;

/// What a pod is to its node.
#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    /// It asks for GPU memory and has not ended.
    Client,
    Plugin,
    Keeper {
        uid: String,
        revision: String,
        is_leaving: bool,
    },
    /// The kubelet refused it its GPU, and a controller makes another.
    Rejected {
        uid: String,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Labels {
    pub enabled: bool,
    pub keeper: bool,
}

/// From the node's GpuNode.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub keeper_up_to_date: Option<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    /// None if there is no such Node.
    pub labels: Option<Labels>,
    pub report: Option<Report>,
    pub pods: BTreeMap<Key, Role>,
}

#[derive(Debug, PartialEq)]
pub enum Chore {
    LabelNode,
    /// Deletes the GpuNode and takes the keeper's label away.
    ReleaseNode,
    ReplaceKeeper {
        pod: Key,
        uid: String,
    },
    ReportKeeper(Verdict),
    ClearRejectedPod {
        pod: Key,
        uid: String,
    },
}

impl Chore {
    pub fn name(&self) -> &'static str {
        match self {
            Self::LabelNode => "LabelNode",
            Self::ReleaseNode => "ReleaseNode",
            Self::ReplaceKeeper { .. } => "ReplaceKeeper",
            Self::ReportKeeper(_) => "ReportKeeper",
            Self::ClearRejectedPod { .. } => "ClearRejectedPod",
        }
    }
}

/// `newest` is the revision of the keeper that the installed chart describes.
pub fn chores(facts: &Facts, newest: Option<&str>) -> Vec<Chore> {
    let Some(labels) = &facts.labels else { return Vec::new() };
    let roles = || facts.pods.values();
    let has_clients = roles().any(|role| *role == Role::Client);
    let has_keeper = roles().any(|role| matches!(role, Role::Keeper { .. }));
    let mut chores = Vec::new();

    // A share pod sent to a node by name does not bring a privileged keeper there: it only keeps one.
    if !labels.keeper && (labels.enabled || (has_clients && has_keeper)) {
        chores.push(Chore::LabelNode);
    }
    // The plugin goes first, or it would write its GpuNode again.
    if labels.keeper && !labels.enabled && !has_clients && !roles().any(|role| *role == Role::Plugin) {
        return vec![Chore::ReleaseNode];
    }
    for (pod, role) in &facts.pods {
        match (role, newest) {
            (Role::Rejected { uid }, _) if labels.enabled || labels.keeper => {
                chores.push(Chore::ClearRejectedPod { pod: pod.clone(), uid: uid.clone() });
            }
            (Role::Keeper { uid, revision, is_leaving: false }, Some(newest)) => {
                let verdict = keeper_verdict(revision == newest, has_clients);
                let replace = (!verdict.holds && !has_clients)
                    .then(|| Chore::ReplaceKeeper { pod: pod.clone(), uid: uid.clone() });
                if facts.report.as_ref().is_some_and(|report| !says(report.keeper_up_to_date.as_ref(), &verdict)) {
                    chores.push(Chore::ReportKeeper(verdict));
                }
                chores.extend(replace);
            }
            _ => {}
        }
    }
    chores
}

fn keeper_verdict(is_newest: bool, is_busy: bool) -> Verdict {
    match (is_newest, is_busy) {
        (true, _) => Verdict::yes("UpToDate", "the keeper is the one that the installed chart describes"),
        (false, false) => Verdict::no("Replacing", "the keeper is being replaced"),
        (false, true) => Verdict::no(
            "WaitingForPods",
            "replacing the keeper would end every GPU process on the node, so it is waiting until the node has no \
             share pods: drain the node to have it now",
        ),
    }
}

fn says(condition: Option<&Condition>, verdict: &Verdict) -> bool {
    condition.is_some_and(|condition| condition.reason == verdict.reason && condition.message == verdict.message)
}

#[cfg(test)]
mod tests {
    use gpushare_api::node::KEEPER_UP_TO_DATE;
    use k8s_openapi::jiff::Timestamp;

    use super::*;

    fn keeper(revision: &str) -> Role {
        Role::Keeper { uid: "uid".into(), revision: revision.into(), is_leaving: false }
    }

    fn node(enabled: bool, keeper: bool, roles: &[Role]) -> Facts {
        let pods = roles.iter().enumerate().map(|(index, role)| (Key::new("ns", index.to_string()), role.clone()));
        Facts { labels: Some(Labels { enabled, keeper }), report: None, pods: pods.collect() }
    }

    fn reported(facts: Facts) -> Facts {
        let condition = keeper_verdict(true, false).into_condition(KEEPER_UP_TO_DATE, &[], Timestamp::UNIX_EPOCH);
        Facts { report: Some(Report { keeper_up_to_date: Some(condition) }), ..facts }
    }

    fn words(facts: &Facts) -> Vec<&'static str> {
        let word = |chore: &Chore| if let Chore::ReportKeeper(verdict) = chore { verdict.reason } else { chore.name() };
        chores(facts, Some("new")).iter().map(word).collect()
    }

    #[test]
    fn the_keepers_label_lasts_from_enabling_until_the_last_client_has_left() {
        assert_eq!(words(&node(true, false, &[])), ["LabelNode"]);
        assert_eq!(words(&node(false, false, &[Role::Client, keeper("new")])), ["LabelNode"]);
        assert_eq!(words(&node(false, true, &[keeper("new")])), ["ReleaseNode"]);
        for settled in [
            node(true, true, &[]),
            node(false, true, &[Role::Client]),
            node(false, true, &[Role::Plugin]),
            node(false, false, &[Role::Client]),
            node(false, false, &[]),
        ] {
            assert_eq!(words(&settled), [""; 0], "{settled:?}");
        }
    }

    #[test]
    fn an_outdated_keeper_is_replaced_only_on_an_idle_node() {
        let idle = || node(true, true, &[keeper("old")]);
        assert_eq!(words(&reported(idle())), ["Replacing", "ReplaceKeeper"]);
        assert_eq!(words(&reported(node(true, true, &[keeper("old"), Role::Client]))), ["WaitingForPods"]);
        assert_eq!(words(&reported(node(true, true, &[keeper("new")]))), [""; 0]);
        assert_eq!(chores(&idle(), None), []);
    }

    #[test]
    fn rejected_pods_are_cleared_from_our_nodes_only() {
        let rejected = [Role::Rejected { uid: "uid".into() }];
        assert_eq!(words(&node(true, true, &rejected)), ["ClearRejectedPod"]);
        assert_eq!(words(&node(false, false, &rejected)), [""; 0]);
    }
}
