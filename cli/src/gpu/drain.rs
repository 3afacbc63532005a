//! `kubectl gpushare drain`. It sets the field on which the operator evicts a GPU's pods, and waits until they are gone.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail, ensure};
use gpushare_api::{GpuNode, key::Key};
use k8s_openapi::api::core::v1::Pod;
use tokio::time::sleep;

use super::{
    Change, DryRun, Options, outcome, print_report,
    remaining::{self, Remaining, State},
    settings,
    target::Target,
};
use crate::{
    cluster::{self, Cluster, all},
    eviction::{self, Refusal},
    terminal::{self, Format},
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const EVICTION_INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct DrainOptions {
    #[command(flatten)]
    options: Options,
    /// Also evict pods that have no controller. Nothing will replace them
    #[arg(long)]
    force: bool,
    /// Leave DaemonSets' pods on the GPU, and do not wait for them
    #[arg(long)]
    ignore_daemonsets: bool,
    /// How long to wait for the GPU to empty; 0 waits for ever. The operator goes on evicting afterwards
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = cluster::duration)]
    timeout: Duration,
}

pub async fn drain(cluster: &Cluster, options: &DrainOptions, format: Option<Format>) -> Result<()> {
    let (target, dry_run, started) = (&options.options.gpu, options.options.dry_run(), Instant::now());
    let say = |line: &str| terminal::progress(line, format);
    let written = settings::write(cluster, target, &Change::Drain, dry_run).await?;
    say(outcome(&options.options, &Change::Drain, &written).trim_end())?;
    // What was last said of each pod, by its UID, and when that was found out.
    let mut reasons: HashMap<String, (State, Instant, String)> = HashMap::new();
    loop {
        let node = settings::read(cluster, &target.node).await?;
        let is_draining = dry_run != DryRun::None || node.spec.gpu(target.index).drain;
        ensure!(is_draining, "the drain of {target} was cancelled: someone else has changed its GpuNode's spec");
        let mut pods = pods_on(cluster, &node, target).await?;
        check_removable(&pods, options)?;
        for (key, pod) in &pods {
            let last = reasons.get(&pod.uid);
            if last.is_some_and(|(state, at, _)| *state == pod.state && at.elapsed() < EVICTION_INTERVAL) {
                continue;
            }
            let reason = advance(cluster, &node, key, pod, dry_run).await?;
            if last.is_none_or(|(_, _, said)| *said != reason) {
                say(&format!("pod {key} {reason}{}", dry_run.suffix()))?;
            }
            reasons.insert(pod.uid.clone(), (pod.state, Instant::now(), reason));
        }
        pods.retain(|_, pod| ![State::DaemonSet, State::Blocked].contains(&pod.state));
        if pods.is_empty() || dry_run != DryRun::None {
            say(&format!("GPU {target} drained{}", dry_run.suffix()))?;
            return print_report(target, &written, format);
        }
        if !options.timeout.is_zero() && started.elapsed() >= options.timeout {
            let left: Vec<_> = pods.iter().map(|(key, pod)| format!("pod {key} {}", reasons[&pod.uid].2)).collect();
            bail!(
                "GPU {target} is not empty after {:?}: {}. The drain goes on until `kubectl gpushare uncordon {target}`",
                options.timeout,
                left.join("; ")
            );
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn pods_on(cluster: &Cluster, node: &GpuNode, target: &Target) -> Result<BTreeMap<Key, Remaining>> {
    // Pods with whole GPUs keep running on a node that is disabled.
    ensure!(node.status.is_some(), "cannot tell which pods are on GPU {target}: {}", settings::no_status(&target.node));
    let on_node = all().fields(&format!("spec.nodeName={}", target.node));
    let pods = cluster.list(cluster.all_objects::<Pod>(), on_node).await?.map_err(|_| {
        anyhow!("you may not list every namespace's pods: follow the drain with `kubectl gpushare top` instead")
    })?;
    Ok(target.find(node).map(|gpu| remaining::on(gpu, &pods)).unwrap_or_default())
}

/// Fails, with their names, if the GPU has pods that no one will remove.
fn check_removable(pods: &BTreeMap<Key, Remaining>, options: &DrainOptions) -> Result<()> {
    let kinds = [
        (State::NoController, options.force, "pods that have no controller (use --force to evict them for good)"),
        (State::DaemonSet, options.ignore_daemonsets, "DaemonSets' pods (use --ignore-daemonsets to leave them)"),
        (State::Static, false, "static pods (remove their manifests from the node)"),
    ];
    let problems = kinds.into_iter().filter(|(_, is_allowed, _)| !is_allowed).filter_map(|(state, _, kind)| {
        let names: Vec<_> = pods.iter().filter(|(_, pod)| pod.state == state).map(|(key, _)| key.to_string()).collect();
        (!names.is_empty()).then(|| format!("{kind}: {}", names.join(", ")))
    });
    let problems: Vec<_> = problems.collect();
    let (target, problems) = (&options.options.gpu, problems.join("; and "));
    ensure!(problems.is_empty(), "cannot empty GPU {target}, which has {problems}. The operator evicts any others");
    Ok(())
}

/// Evicts the pod if the operator will not, and says what it waits for.
async fn advance(cluster: &Cluster, node: &GpuNode, key: &Key, pod: &Remaining, dry_run: DryRun) -> Result<String> {
    let plugin_is_gone = node.status.as_ref().is_some_and(|status| status.plugin_is_gone());
    Ok(match pod.state {
        State::DaemonSet | State::Static => "stays, because it belongs to its node".into(),
        State::Blocked => {
            "stays, and cannot start: it bypassed gpushare's scheduler, and so would its replacement".into()
        }
        State::Terminating => "is terminating".into(),
        State::Unreleased if plugin_is_gone => "is gone, but its node has no device plugin to confirm that".into(),
        State::Unreleased => "is gone, and its node is releasing the GPU".into(),
        // For a pod that the operator evicts, a dry run tells whether a budget is in the way.
        State::Controlled | State::NoController => {
            let only_ask = pod.state == State::Controlled || dry_run != DryRun::None;
            match eviction::evict(cluster, key, &pod.uid, only_ask).await? {
                Ok(()) | Err(Refusal::Gone) => "is being evicted".into(),
                Err(Refusal::Forbidden(_)) if pod.state == State::Controlled => "waits for its eviction".into(),
                Err(refusal @ Refusal::Forbidden(_)) => bail!("cannot evict {key}: {refusal}"),
                Err(refusal) => format!("cannot be evicted yet: {refusal}"),
            }
        }
    })
}
