//! The extender's *bind*. It takes a pod and the node that the scheduler chose, and writes the pod's Binding.
//!
//! A bind reserves GPUs in the cache, and waits until the device plugin could tell this pod from the node's other new
//! pods ([`super::node_info::NodeInfo::may_bind`]). It then records the pod in the bind Lease, checks that the node's
//! GpuNode is still ready, and writes the Binding. If the pod or the Lease has changed meanwhile, it starts again from
//! the reservation.

use std::{fmt, pin::pin, sync::Arc, time::Duration};

use serde::Deserialize;
use tokio::sync::Mutex;

use super::{
    api_server::{self, BindApi},
    bind_lease::BindLease,
    cache::{Cache, CacheState},
    fit_error::FitError,
    pod_info::{PodInfo, Stage},
};
use crate::watch::Key;

/// When the caller drops a bind. It is shorter than the time limit of a request, so the scheduler learns the reason.
pub const BIND_TIMEOUT: Duration = Duration::from_secs(7);
/// When a bind stops waiting for those before it. It is shorter than [`BIND_TIMEOUT`], because a bind that is dropped
/// while it holds the Lease forces the next one to take over.
pub const QUEUE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ExtenderBindingArgs {
    pub pod_name: String,
    pub pod_namespace: String,
    #[serde(rename = "PodUID")]
    pub pod_uid: String,
    pub node: String,
}

impl fmt::Display for ExtenderBindingArgs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{} to {}", self.pod_namespace, self.pod_name, self.node)
    }
}

/// The scheduler retries the pod after any of these.
#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("the GPU's room was taken meanwhile ({0:?}); trying again")]
    DoesNotFit(FitError),
    #[error("the pod is gone or is already bound")]
    NotPending,
    #[error("the node has not yet admitted the GPU pods before this one, or the API server is slow; trying again")]
    TimedOut,
    #[error("cannot {0}: {1}")]
    Api(&'static str, kube::Error),
}

pub struct Binder<A> {
    api: A,
    cache: Arc<Cache>,
    /// Its lock lets one bind write at a time. It is `None` whenever the outcome of the last Binding is not known.
    lease: Mutex<Option<BindLease>>,
}

/// Releases the pod's GPUs unless its Binding is known to be written, also when the bind is dropped half way.
struct Reservation<'a> {
    cache: &'a Cache,
    key: Key,
    uid: &'a str,
    bound: bool,
}

impl Reservation<'_> {
    fn pod<'s>(&self, state: &'s CacheState) -> Option<&'s Arc<PodInfo>> {
        state.cluster.pod(&self.key).filter(|pod| pod.uid == self.uid)
    }

    /// Chooses the GPUs again, from the cache as it is now.
    fn renew(&self, state: &mut CacheState, node: &str) -> Result<(), BindError> {
        self.pod(state).filter(|pod| !pod.terminating).ok_or(BindError::NotPending)?;
        state.queue.forget(&self.key);
        state.cluster.reserve(&self.key, node).ok_or(BindError::NotPending)?.map_err(BindError::DoesNotFit)
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.cache.write(|state| {
            if !self.bound && self.pod(state).is_some() {
                state.cluster.release(&self.key);
            }
        });
    }
}

impl<A: BindApi> Binder<A> {
    pub fn new(api: A, cache: Arc<Cache>) -> Self {
        Self { api, cache, lease: Mutex::default() }
    }

    /// The caller keeps the time: `queue_timeout` completes after [`QUEUE_TIMEOUT`], and the future is dropped after
    /// [`BIND_TIMEOUT`]. It is safe to drop at any point.
    pub async fn bind(
        &self,
        args: &ExtenderBindingArgs,
        queue_timeout: impl Future<Output = ()>,
    ) -> Result<(), BindError> {
        let (cache, node, key) = (&*self.cache, args.node.as_str(), Key::new(&args.pod_namespace, &args.pod_name));
        let mut queue_timeout = pin!(queue_timeout);
        // The scheduler's watch may have shown it the pod before ours did.
        cache.until(|state| state.cluster.pod(&key).is_some_and(|pod| pod.uid == args.pod_uid)).await;
        if cache.read().cluster.pod(&key).is_some_and(|pod| pod.stage != Stage::Pending) {
            return Err(BindError::NotPending);
        }
        let mut reservation = Reservation { cache, key: key.clone(), uid: &args.pod_uid, bound: false };
        loop {
            cache.write(|state| reservation.renew(state, node))?;
            let queue = async {
                cache.until(|state| state.cluster.may_bind(&key)).await;
                self.lease.lock().await
            };
            let mut slot = tokio::select! {
                biased;
                slot = queue => slot,
                () = &mut queue_timeout => return Err(BindError::TimedOut),
            };
            let lease = match slot.take() {
                Some(lease) => lease,
                None => self.take_over(&key).await?,
            };
            // The cache may have changed while this bind waited for the lock or took over.
            let sent = cache.write(|state| {
                reservation.renew(state, node)?;
                let pod = if state.cluster.may_bind(&key) { state.cluster.mark_sent(&key) } else { None };
                Ok(pod.map(|pod| (state.cluster.compute_limit(&pod), state.cluster.is_quarantined(&pod), pod)))
            });
            let Ok(Some((compute_limit, is_quarantined, pod))) = sent else {
                *slot = Some(lease);
                sent?;
                continue;
            };
            let (lease, refusal) = tokio::join!(lease.announce(&self.api, &pod), self.refusal(node, &pod));
            let lease = match lease {
                Ok(lease) => lease,
                Err(error) if api_server::is_outdated(&error) => continue,
                Err(error) => return Err(BindError::Api("write the Lease that orders binds", error)),
            };
            if let Some(error) = refusal? {
                *slot = Some(lease);
                return Err(BindError::DoesNotFit(error));
            }
            match self.api.create_binding(api_server::binding(&pod, compute_limit, is_quarantined)).await {
                Ok(()) => reservation.bound = true,
                Err(error) if api_server::is_outdated(&error) => {}
                Err(error) => return Err(BindError::Api("write the binding", error)),
            }
            *slot = Some(lease);
            drop(slot);
            if reservation.bound {
                return Ok(());
            }
            cache.until(|state| reservation.pod(state).is_none_or(|now| now.version != pod.version)).await;
        }
    }

    /// Takes the Lease, and waits until the cache has every earlier Binding. A watch delivers changes in order, so it
    /// has them all once it shows a change that is made now.
    async fn take_over(&self, key: &Key) -> Result<BindLease, BindError> {
        let lease =
            BindLease::take_over(&self.api).await.map_err(|error| BindError::Api("take over binding", error))?;
        let version = self.api.touch(key, None).await.map_err(|error| BindError::Api("touch the pod", error))?;
        self.cache.until(|state| state.pods_version >= version).await;
        Ok(lease)
    }

    /// Why the node or a planned GPU does not take the pod, read from the API server and not from the cache. A device
    /// plugin exits soon after it marks its GpuNode as not ready, and the kubelet rejects for good a pod that arrives
    /// after that. A cordon must hold from the moment that it is written.
    async fn refusal(&self, node: &str, pod: &PodInfo) -> Result<Option<FitError>, BindError> {
        if pod.plan.is_empty() {
            return Ok(None);
        }
        let node = self.api.get_gpu_node(node).await.map_err(|error| BindError::Api("read the GpuNode", error))?;
        let open = node.as_ref().and_then(|node| Some((&node.spec, node.status.as_ref().filter(|s| s.is_open())?)));
        let Some((spec, status)) = open else { return Ok(Some(FitError::NotServing)) };
        let mut planned = status.gpus.iter().filter(|gpu| pod.plan.gpus().any(|uuid| uuid == gpu.uuid));
        Ok(planned.any(|gpu| !spec.gpu(gpu.index).admits(&pod.key.namespace)).then_some(FitError::OffLimits))
    }
}
