//! The watches behind both controllers. They update the two indexes from pods, GpuShares, GpuNodes, Nodes and the
//! ControllerRevisions of gpushare's DaemonSets. The share controller also needs workloads, their `FailedCreate`
//! events, namespaces and quotas. Every replica runs them, so a new leader has nothing to list.

use std::{
    fmt::Debug,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard},
};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use gpushare_api::{GpuNode, GpuShare, names::COMPONENT_LABEL};
use k8s_openapi::api::{
    apps::v1::{ControllerRevision, DaemonSet, ReplicaSet, StatefulSet},
    batch::v1::Job,
    core::v1::{Namespace, Node, Pod},
};
use kube::{Api, Client, Resource, core::PartialObjectMeta, runtime::watcher::Config};
use serde::de::DeserializeOwned;
use tokio::sync::watch::Sender;

use super::{
    node::{KEEPER_COMPONENT, NodeIndex, NodeSettings, PLUGIN_COMPONENT},
    share::{FAILED_CREATE, ShareIndex},
};
use crate::watch::{self, Change, Key};

#[derive(Clone)]
pub struct Indexes {
    pub(super) shares: Arc<Mutex<ShareIndex>>,
    pub(super) nodes: Arc<Mutex<NodeIndex>>,
    /// For each watch, whether it has finished its first list.
    synced: Sender<[bool; 5]>,
    /// The same for those that only the shares' status needs. Admission and the node controller do not wait for them.
    status_synced: Sender<[bool; 8]>,
}

impl Indexes {
    /// `namespace` is the one that gpushare is installed in.
    pub fn new(
        namespace: &str,
        whole_gpu_resource: &str,
        settings: NodeSettings,
        max_isolated_gpus: Option<u32>,
    ) -> Self {
        let nodes = Arc::new(Mutex::new(NodeIndex::new(namespace, whole_gpu_resource, settings)));
        let shares = Arc::new(Mutex::new(ShareIndex::new(max_isolated_gpus)));
        Self { shares, nodes, synced: Sender::default(), status_synced: Sender::default() }
    }

    pub fn shares(&self) -> MutexGuard<'_, ShareIndex> {
        self.shares.lock().unwrap()
    }

    pub fn nodes(&self) -> MutexGuard<'_, NodeIndex> {
        self.nodes.lock().unwrap()
    }

    pub fn is_synced(&self) -> bool {
        !self.synced.borrow().contains(&false)
    }

    pub async fn wait_until_synced(&self) {
        self.synced.subscribe().wait_for(|synced| !synced.contains(&false)).await.expect("we hold the sender");
    }

    pub(super) async fn wait_until_status_is_known(&self) {
        self.status_synced.subscribe().wait_for(|synced| !synced.contains(&false)).await.expect("we hold the sender");
    }

    /// Runs the watches for ever.
    pub async fn follow(self, client: Client) {
        let all = Config::default;
        // A workload names its share in its template, which no selector can reach.
        let mut for_status = stream::select_all([
            self.for_status::<ReplicaSet>(0, &client, all(), ShareIndex::set_workload),
            self.for_status::<StatefulSet>(1, &client, all(), ShareIndex::set_workload),
            self.for_status::<DaemonSet>(2, &client, all(), ShareIndex::set_workload),
            self.for_status::<Job>(3, &client, all(), ShareIndex::set_workload),
            self.for_status(4, &client, all().fields(&format!("reason={FAILED_CREATE}")), ShareIndex::set_event),
            self.for_status(5, &client, all(), ShareIndex::set_quota),
            self.for_status::<PartialObjectMeta<Namespace>>(6, &client, all(), |shares, key, namespace| {
                shares.set_namespace(&key.name, namespace.map(|namespace| &namespace.metadata));
            }),
            self.for_status::<PartialObjectMeta<Node>>(
                7,
                &client,
                all().fields("spec.unschedulable=true"),
                |shares, key, node| {
                    shares.set_unschedulable(&key.name, node.is_some());
                },
            ),
        ]);
        // No label selector: a pod stays in its share if its label is changed, and may request GPU memory without one.
        let mut pods = pin!(watch::changes::<Pod>(&client, Config::default()));
        let mut shares = pin!(watch::changes::<GpuShare>(&client, Config::default()));
        let mut gpu_nodes = pin!(watch::changes::<GpuNode>(&client, Config::default()));
        let mut nodes = pin!(watch::changes::<PartialObjectMeta<Node>>(&client, Config::default()));
        let ours = Config::default().labels(&format!(
            "app.kubernetes.io/name=gpushare,{COMPONENT_LABEL} in ({KEEPER_COMPONENT},{PLUGIN_COMPONENT})"
        ));
        let mut revisions = pin!(watch::changes_in::<ControllerRevision>(Api::default_namespaced(client), ours));
        loop {
            tokio::select! {
                Some(change) = pods.next() => self.apply(0, change, |key, pod| {
                    self.shares().set_pod(key, pod.as_ref());
                    self.nodes().set_pod(key, pod.as_ref());
                }),
                Some(change) = shares.next() => self.apply(1, change, |key, share| self.shares().set_share(key, share)),
                Some(change) = gpu_nodes.next() => self.apply(2, change, |key, node| {
                    self.shares().set_gpu_node(&key.name, node.as_ref());
                    self.nodes().set_gpu_node(key, node.as_ref());
                }),
                Some(change) = nodes.next() => self.apply(3, change, |key, node| {
                    self.nodes().set_node(key, node.as_ref().map(|node| &node.metadata));
                }),
                Some(change) = revisions.next() => self.apply(4, change, |key, revision| {
                    self.nodes().set_revision(&key.name, revision.as_ref());
                }),
                Some(()) = for_status.next() => {}
            }
            // A long list never blocks this task, which would starve admission on the same threads.
            tokio::task::coop::consume_budget().await;
        }
    }

    /// A watch that changes the share index as it is polled.
    fn for_status<K>(
        &self,
        watch: usize,
        client: &Client,
        selection: Config,
        set: fn(&mut ShareIndex, &Key, Option<&K>),
    ) -> BoxStream<'_, ()>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let apply = move |change| match change {
            Change::Set(key, object) => set(&mut self.shares(), &key, Some(&object)),
            Change::Gone(key) => set(&mut self.shares(), &key, None),
            Change::Synced => self.status_synced.send_modify(|synced| synced[watch] = true),
        };
        watch::changes::<K>(client, selection).map(apply).boxed()
    }

    fn apply<K>(&self, watch: usize, change: Change<K>, set: impl FnOnce(&Key, Option<K>)) {
        match change {
            Change::Set(key, object) => set(&key, Some(object)),
            Change::Gone(key) => set(&key, None),
            Change::Synced => self.synced.send_modify(|synced| synced[watch] = true),
        }
    }
}
