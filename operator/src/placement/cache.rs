//! Placement's cache. Its watches update a [`CacheState`] behind a lock, and callers can wait for that to change.

use std::{
    pin::pin,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use futures::StreamExt;
use gpushare_api::{GpuNode, names::MAX_ISOLATED_GPUS_LABEL};
use k8s_openapi::api::{
    core::v1::{Namespace, Node, Pod, ResourceQuota},
    policy::v1::PodDisruptionBudget,
};
use kube::{Api, Client, Resource, runtime::watcher::Config};
use serde::de::DeserializeOwned;
use tokio::sync::watch::Sender;
use tracing::info;

use super::{cluster::ClusterState, pod_info, preemption::Budgets, queue::PendingQueue};
use crate::watch::{self, Change, Key};

const WATCHES: usize = 6;

#[derive(Default)]
pub struct CacheState {
    pub cluster: ClusterState,
    pub budgets: Budgets,
    pub queue: PendingQueue,
    /// Every change to a pod up to this resource version is in `cluster`.
    pub pods_version: u64,
    /// Something outside `cluster` has changed that may matter to a pending pod.
    pub dirty: bool,
    /// The number of watches that have finished their first list.
    synced: usize,
}

impl CacheState {
    pub fn is_synced(&self) -> bool {
        self.synced == WATCHES
    }
}

pub struct Cache {
    state: Mutex<CacheState>,
    changed: Sender<()>,
}

impl Cache {
    pub fn new(cluster: ClusterState) -> Self {
        Self { state: Mutex::new(CacheState { cluster, ..CacheState::default() }), changed: Sender::new(()) }
    }

    pub fn read(&self) -> MutexGuard<'_, CacheState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and wakes those who wait in [`Self::until`].
    pub fn write<T>(&self, change: impl FnOnce(&mut CacheState) -> T) -> T {
        let result = change(&mut self.read());
        self.changed.send_replace(());
        result
    }

    /// Waits until `condition` is true of the state.
    pub async fn until(&self, condition: impl Fn(&CacheState) -> bool) {
        let mut changes = self.changed.subscribe();
        while !condition(&self.read()) {
            changes.changed().await.expect("the cache holds the sender");
        }
    }

    /// Runs the watches for ever.
    pub async fn follow(&self, client: &Client) {
        let all = Config::default;
        tokio::join!(
            self.watch::<Pod>(client, all().fields("status.phase!=Succeeded,status.phase!=Failed"), {
                // A list is not ordered by resource version, so its versions count only once it is complete.
                let mut newest = 0;
                move |state, change, listing| {
                    if let Some((key, pod)) = change {
                        newest = newest.max(pod.map_or(0, pod_info::version));
                        state.cluster.set_pod(key, pod);
                    }
                    if !listing {
                        state.pods_version = newest;
                    }
                }
            }),
            self.objects::<Node>(client, all(), |state, key, node| state.cluster.set_node(&key.name, node)),
            self.objects::<GpuNode>(client, all(), |state, key, node| state.cluster.set_gpu_node(&key.name, node)),
            self.objects::<Namespace>(client, all().labels(MAX_ISOLATED_GPUS_LABEL), |state, key, namespace| {
                state.cluster.set_namespace(&key.name, namespace);
            }),
            self.objects::<ResourceQuota>(client, all().labels(MAX_ISOLATED_GPUS_LABEL), |state, key, quota| {
                state.cluster.set_quota(key, quota);
            }),
            self.objects::<PodDisruptionBudget>(client, all(), |state, key, budget| {
                state.budgets.set(key, budget);
                state.dirty = true;
            }),
        );
    }

    async fn objects<K: Watched>(
        &self,
        client: &Client,
        selection: Config,
        set: fn(&mut CacheState, &Key, Option<&K>),
    ) {
        let apply = |state: &mut CacheState, change: Option<(&Key, Option<&K>)>, _| {
            change.into_iter().for_each(|(key, object)| set(state, key, object));
        };
        self.watch(client, selection, apply).await;
    }

    /// Calls `apply` with each change, and with `None` at the end of a list. Its last argument is true during a list.
    async fn watch<K: Watched>(
        &self,
        client: &Client,
        selection: Config,
        mut apply: impl FnMut(&mut CacheState, Option<(&Key, Option<&K>)>, bool),
    ) {
        let mut changes = pin!(watch::changes_and_lists(Api::all(client.clone()), selection));
        let mut first = true;
        while let Some((change, listed)) = changes.next().await {
            self.write(|state| match &change {
                Change::Set(key, object) => apply(state, Some((key, Some(object))), listed),
                Change::Gone(key) => apply(state, Some((key, None)), listed),
                Change::Synced => {
                    apply(state, None, false);
                    if std::mem::take(&mut first) {
                        state.synced += 1;
                        if state.is_synced() {
                            state.queue.adopt_pending_pods(&state.cluster, Instant::now());
                            info!(pods = state.cluster.pods().count(), "the cache is synced");
                        }
                    }
                }
            });
        }
    }
}

trait Watched: Resource<DynamicType = ()> + Clone + std::fmt::Debug + DeserializeOwned + Send + 'static {}
impl<K: Resource<DynamicType = ()> + Clone + std::fmt::Debug + DeserializeOwned + Send + 'static> Watched for K {}
