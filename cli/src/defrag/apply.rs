//! Carries out a plan. It holds the plan's GPUs for the waiting pod, evicts one pod, and waits until its replacement
//! runs. Before each further eviction it checks, on the cluster as it is then, that the rest of the plan still works.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gpushare_api::{
    key::Key,
    names::{NOMINATED_GPUS_ANNOTATION, NOMINATED_NODE_ANNOTATION},
    pod,
};
use gpushare_placement::{
    defrag::{DefragPlan, NoPlan},
    pod_info::{HeldGpus, NOMINATION_TIMEOUT, PodInfo},
};
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::snapshot::Snapshot;
use crate::{
    cluster::{Cluster, all},
    eviction, pods,
    terminal::{self, Format},
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Placement drops a hold that is not renewed, so none outlives this program for long.
const RENEW_INTERVAL: Duration = Duration::from_secs(NOMINATION_TIMEOUT.as_secs() / 3);

struct Run<'a> {
    cluster: &'a Cluster,
    waiting: &'a PodInfo,
    plan: DefragPlan,
    format: Option<Format>,
    renewed: Instant,
    /// For the message of a timeout.
    waits_for: String,
}

pub async fn apply(
    cluster: &Cluster,
    waiting: &Arc<PodInfo>,
    plan: DefragPlan,
    time_limit: Duration,
    format: Option<Format>,
) -> Result<()> {
    let mut run = Run { cluster, waiting, plan, format, renewed: Instant::now(), waits_for: "the API server".into() };
    // No pod is evicted unless all can be.
    for step in &run.plan.moves {
        run.evict(&step.pod, true).await.context("nothing was moved")?;
    }
    let result = timeout(if time_limit.is_zero() { Duration::MAX } else { time_limit }, run.move_all()).await;
    // If this fails too, the hold expires.
    let _ = run.annotate(Value::Null, Value::Null).await;
    result.map_err(|_| anyhow!("gave up after {time_limit:?}, waiting for {}", run.waits_for))?
}

impl Run<'_> {
    async fn move_all(&mut self) -> Result<()> {
        while !self.plan.moves.is_empty() {
            self.hold().await?;
            let moved = self.plan.moves.remove(0).pod;
            self.move_pod(&moved).await?;
            if !self.plan.moves.is_empty() {
                self.check_the_rest().await?;
            }
        }
        loop {
            let pod = self.get(self.waiting).await?;
            if self.is_running(&pod)? {
                return Ok(());
            }
            self.pause().await?;
        }
    }

    async fn move_pod(&mut self, moved: &PodInfo) -> Result<()> {
        let pod = self.get(moved).await?;
        let earlier: HashSet<_> = self.siblings(&pod).await?.iter().map(ResourceExt::uid).collect();
        self.evict(moved, false).await?;
        terminal::progress(&format!("pod {} evicted", moved.key), self.format)?;
        loop {
            let siblings = self.siblings(&pod).await?;
            let mut new = siblings.iter().filter(|new| !earlier.contains(&new.uid()) && !pod::has_ended(new));
            self.waits_for =
                format!("a replacement of {}: its controller's events may say why there is none", moved.key);
            if let Some(replacement) = new.next()
                && self.is_running(replacement)?
            {
                return Ok(());
            }
            self.pause().await?;
        }
    }

    /// Keeps those of the remaining moves that are still needed. It never adds a pod that the user has not been shown.
    async fn check_the_rest(&mut self) -> Result<()> {
        self.hold().await?;
        let mut snapshot = Snapshot::gather(self.cluster).await?;
        let key = &self.waiting.key;
        snapshot.cluster.set_nomination_expired(key, true);
        let waiting = snapshot.cluster.pod(key).filter(|pod| pod.uid == self.waiting.uid);
        let waiting = waiting.with_context(|| format!("the pod {key} is gone, so no more pods are moved"))?;
        let is_planned = |pod: &PodInfo| self.plan.moves.iter().any(|step| step.pod.uid == pod.uid);
        let rest = match waiting.node {
            Some(_) => Err(NoPlan::NotNeeded),
            None => snapshot.with_planner(is_planned, |planner| planner.plan(waiting, &[self.plan.node().into()])),
        };
        match rest {
            Ok(plan) => self.plan = plan,
            Err(NoPlan::NotNeeded) => self.plan.moves.clear(),
            Err(_) => bail!("the cluster has changed, and the remaining moves no longer make room: run defrag again"),
        }
        Ok(())
    }

    /// Says so if it is, and otherwise notes what it waits for.
    fn is_running(&mut self, pod: &Pod) -> Result<bool> {
        let key = Key::of(&pod.metadata);
        match pods::waiting_state(pod) {
            Some(state) if pod::has_ended(pod) => bail!("the pod {key} has failed: {}", state.message),
            Some(state) => {
                self.waits_for = format!("the pod {key}: {}", state.message);
                Ok(false)
            }
            None => {
                let node = pods::node(pod).unwrap_or_default();
                terminal::progress(&format!("pod {key} is running on {node}"), self.format).map(|()| true)
            }
        }
    }

    async fn pause(&mut self) -> Result<()> {
        sleep(POLL_INTERVAL).await;
        if self.renewed.elapsed() >= RENEW_INTERVAL { self.hold().await } else { Ok(()) }
    }

    async fn hold(&mut self) -> Result<()> {
        let uuids = self.plan.gpus.iter().map(|gpu| gpu.uuid.to_string()).collect();
        let held = HeldGpus { uuids, renewed: Timestamp::now().to_string() };
        self.renewed = Instant::now();
        self.annotate(self.plan.node().into(), held.to_string().into()).await
    }

    /// An admission policy lets these annotations change only through the status subresource.
    async fn annotate(&self, node: Value, gpus: Value) -> Result<()> {
        let PodInfo { key, uid, .. } = self.waiting;
        let annotations = json!({NOMINATED_NODE_ANNOTATION: node, NOMINATED_GPUS_ANNOTATION: gpus});
        let patch = Patch::Merge(json!({"metadata": {"uid": uid, "annotations": annotations}}));
        let pods = self.cluster.in_namespace::<Pod>(&key.namespace);
        let answer = self.cluster.ask(pods.patch_status(&key.name, &PatchParams::default(), &patch)).await?;
        answer.map(drop).map_err(|status| match status.code {
            403 => {
                anyhow!("you may not patch pods/status, which keeps the room for {key}: ask a cluster administrator")
            }
            404 | 409 => anyhow!("the pod {key} is gone, so no more pods are moved"),
            _ => anyhow!("cannot keep the room for {key}: {}", status.message),
        })
    }

    async fn evict(&self, pod: &PodInfo, dry_run: bool) -> Result<()> {
        let answer = eviction::evict(self.cluster, &pod.key, &pod.uid, dry_run).await?;
        answer.map_err(|refusal| anyhow!("cannot evict {}: {refusal}", pod.key))
    }

    async fn get(&self, PodInfo { key, uid, .. }: &PodInfo) -> Result<Pod> {
        let answer = self.cluster.ask(self.cluster.in_namespace::<Pod>(&key.namespace).get_opt(&key.name)).await?;
        let pod =
            answer.map_err(|status| anyhow!("cannot read the pod {key}: {}", status.message))?.unwrap_or_default();
        ensure!(pod.metadata.uid.as_ref() == Some(uid), "the pod {key} is gone: run defrag again");
        Ok(pod)
    }

    /// The pods of the same controller.
    async fn siblings(&self, pod: &Pod) -> Result<Vec<Pod>> {
        let controller = |pod: &Pod| {
            pod.owner_references().iter().find(|owner| owner.controller == Some(true)).map(|owner| owner.uid.clone())
        };
        let (namespace, own) = (pod.namespace().unwrap_or_default(), controller(pod));
        let listed =
            self.cluster.list_where(self.cluster.in_namespace(&namespace), all(), |other| controller(other) == own);
        listed.await?.map_err(|_| anyhow!("you may not list the pods of the namespace {namespace}"))
    }
}
