//! The warning for deleting a share that is in use, and the refusal of an uninstall while share pods run.

use crate::watch::Key;

const MAX_NAMED: usize = 10;

pub fn share_warning(share: &str, pods: u32) -> Option<String> {
    (pods > 0).then(|| {
        format!(
            "the GpuShare {share:?} is in use by {pods} pod(s): they keep running, but new and replacement pods are \
             refused until it exists again"
        )
    })
}

pub fn uninstall_refusal<'a>(share_pods: impl Iterator<Item = &'a Key>) -> Option<String> {
    let mut pods: Vec<_> = share_pods.collect();
    pods.sort();
    let mut names: Vec<_> = pods.iter().take(MAX_NAMED).map(ToString::to_string).collect();
    names.extend((pods.len() > MAX_NAMED).then(|| "...".into()));
    (!pods.is_empty()).then(|| {
        format!(
            "uninstalling gpushare would break the GPU processes of {} running share pod(s): {}. Delete them first, or \
             give the chart the value uninstall.force=true (with Helm: `helm upgrade --reuse-values --set \
             uninstall.force=true`) and then uninstall",
            pods.len(),
            names.join(", ")
        )
    })
}
