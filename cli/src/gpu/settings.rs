//! Changes one GPU's entry in its GpuNode's spec.

use std::fmt;

use anyhow::{Result, anyhow, bail, ensure};
use gpushare_api::{GpuNode, gpu_settings::GpuSettings, names::ENABLED_LABEL};
use kube::{ResourceExt, api::PatchParams};
use serde_json::json;

use super::{
    DryRun,
    target::{self, Target},
};
use crate::cluster::Cluster;

/// An attempt fails only if another's change to the spec succeeds, so this many users can write at once.
const MAX_ATTEMPTS: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Cordon,
    Uncordon,
    Drain,
    Reserve(String),
    Unreserve,
}

impl Change {
    fn apply(&self, settings: GpuSettings) -> GpuSettings {
        match self {
            Self::Cordon => GpuSettings { cordoned: true, ..settings },
            Self::Uncordon => GpuSettings { cordoned: false, drain: false, ..settings },
            Self::Drain => GpuSettings { cordoned: true, drain: true, ..settings },
            Self::Reserve(namespace) => GpuSettings { reserved_for: Some(namespace.clone()), ..settings },
            Self::Unreserve => GpuSettings { reserved_for: None, ..settings },
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cordon | Self::Drain => f.write_str("cordoned"),
            Self::Uncordon => f.write_str("uncordoned"),
            Self::Reserve(namespace) => write!(f, "reserved for {namespace}"),
            Self::Unreserve => f.write_str("unreserved"),
        }
    }
}

pub struct Written {
    /// As it was read before the write.
    pub node: GpuNode,
    pub before: GpuSettings,
    pub after: GpuSettings,
}

impl Written {
    pub fn is_changed(&self) -> bool {
        self.before != self.after
    }
}

/// The entries with `new` in place of the one of its index. An entry that sets nothing is left out.
fn with_entry(entries: &[GpuSettings], new: &GpuSettings) -> Vec<GpuSettings> {
    let mut entries = entries.to_vec();
    match entries.iter_mut().find(|entry| entry.index == new.index) {
        Some(entry) => entry.clone_from(new),
        None => entries.push(new.clone()),
    }
    entries.retain(|entry| *entry != GpuSettings { index: new.index, ..GpuSettings::default() });
    entries
}

pub async fn read(cluster: &Cluster, node: &str) -> Result<GpuNode> {
    cluster.ask(cluster.all_objects::<GpuNode>().get(node)).await?.map_err(|status| match status.code {
        403 => anyhow!("you may not read GpuNodes: ask a cluster administrator to run this"),
        404 => anyhow!("there is no GpuNode {node}: `kubectl get gpunodes` lists the nodes whose GPUs gpushare has"),
        _ => anyhow!("cannot read the GpuNode {node}: {}", status.message),
    })
}

/// Why a GpuNode has only a spec, and the cure.
pub fn no_status(node: &str) -> String {
    format!("no device plugin reports on {node}. Join it to the cluster, with the label {ENABLED_LABEL}=true")
}

/// The write's condition is the generation and not the resource version, which changes with every write of the status.
pub async fn write(cluster: &Cluster, target: &Target, change: &Change, dry_run: DryRun) -> Result<Written> {
    let name = &target.node;
    let mut node = read(cluster, name).await?;
    for _ in 0..MAX_ATTEMPTS {
        // The entry of a GPU that has been removed can still be cleared.
        let has_entry = node.spec.gpus.iter().any(|entry| entry.index == target.index);
        if target.find(&node).is_none() && !has_entry {
            ensure!(node.status.is_some(), "cannot find GPU {target}: {}", no_status(name));
            let known = target::names(&node).join(", ");
            ensure!(!known.is_empty(), "{name} reports no GPUs: `kubectl describe gpunode {name}` says why");
            bail!("{name} has no GPU {}: it has {known}", target.index);
        }
        let before = node.spec.gpu(target.index);
        let written = Written { after: change.apply(before.clone()), before, node };
        if !written.is_changed() || dry_run == DryRun::Client {
            return Ok(written);
        }
        let entries = with_entry(&written.node.spec.gpus, &written.after);
        let patch = json!([
            {"op": "test", "path": "/metadata/uid", "value": written.node.uid()},
            {"op": "test", "path": "/metadata/generation", "value": written.node.metadata.generation},
            match entries.is_empty() {
                true => json!({"op": "remove", "path": "/spec/gpus"}),
                false => json!({"op": "add", "path": "/spec/gpus", "value": entries}),
            },
        ]);
        let field_manager = Some("kubectl-gpushare".into());
        let params = PatchParams { dry_run: dry_run == DryRun::Server, field_manager, ..PatchParams::default() };
        let refusal = match cluster.json_patch::<GpuNode>(name, &params, &patch).await? {
            Ok(stored) if stored.spec.gpu(target.index) == written.after => return Ok(written),
            Ok(_) => bail!(
                "the API server dropped the setting, because its GpuNode CRD has no spec.gpus: upgrade the chart and \
                 its CRDs to version {}",
                env!("CARGO_PKG_VERSION")
            ),
            Err(refusal) => refusal,
        };
        let reason = &refusal.message;
        ensure!(refusal.code != 403, "you may not change GpuNodes: ask a cluster administrator to run this ({reason})");
        node = read(cluster, name).await?;
        let version = |node: &GpuNode| (node.uid(), node.metadata.generation);
        let lost_a_race = refusal.code == 409 || version(&node) != version(&written.node);
        ensure!(lost_a_race, "cannot change the GpuNode {name}: {reason}");
    }
    bail!("the spec of the GpuNode {name} keeps changing: stop what else writes it, and try again")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, to_value};

    use super::*;

    fn changed(entries: Value, index: u32, change: Change) -> Value {
        let spec: gpushare_api::node::GpuNodeSpec = from_value(json!({"gpus": entries})).unwrap();
        to_value(with_entry(&spec.gpus, &change.apply(spec.gpu(index)))).unwrap()
    }

    #[test]
    fn a_change_touches_only_its_own_fields_of_its_own_gpu() {
        let all = json!({"index": 2, "cordoned": true, "drain": true, "reservedFor": "a"});
        let cordoned = json!({"index": 0, "cordoned": true});
        assert_eq!(changed(json!([all]), 0, Change::Cordon), json!([all, cordoned]));
        assert_eq!(changed(json!([all]), 2, Change::Cordon), json!([all]));
        assert_eq!(changed(json!([{"index": 2, "reservedFor": "a"}]), 2, Change::Drain), json!([all]));
        assert_eq!(
            changed(json!([all, cordoned]), 2, Change::Uncordon),
            json!([{"index": 2, "reservedFor": "a"}, cordoned])
        );
        assert_eq!(changed(json!([all]), 2, Change::Unreserve), json!([{"index": 2, "cordoned": true, "drain": true}]));
    }

    #[test]
    fn an_entry_that_sets_nothing_is_removed() {
        assert_eq!(changed(json!([{"index": 1, "drain": true}]), 1, Change::Uncordon), json!([]));
        assert_eq!(changed(json!([{"index": 1, "reservedFor": "a"}]), 1, Change::Unreserve), json!([]));
    }
}
