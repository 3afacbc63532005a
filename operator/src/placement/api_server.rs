//! Every request that placement makes to the API server, apart from its watches.

use gpushare_api::{
    GpuNode,
    names::{
        COMPUTE_LIMIT_ANNOTATION, NOMINATED_GPUS_ANNOTATION, NOMINATED_NODE_ANNOTATION, PLANNED_GPU_ANNOTATION,
        QUARANTINED_ANNOTATION, RETRY_ANNOTATION,
    },
    reason::EventReason,
};
use k8s_openapi::{
    api::{
        coordination::v1::Lease,
        core::v1::{Binding, ObjectReference, Pod},
    },
    jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, EvictParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions},
    runtime::events::{Event, EventType, Recorder},
};
use serde_json::{Value, json};

use super::pod_info::{self, PodInfo};
use crate::watch::Key;

/// The requests that a bind makes. The placement simulation implements them too, to delay and reorder them.
pub trait BindApi: Sync {
    /// Reads a Lease of our own namespace.
    fn get_lease(&self, name: &str) -> impl Future<Output = kube::Result<Option<Lease>>> + Send;

    /// Replaces the Lease if it still has this resource version, or creates it if none is given.
    fn put_lease(&self, lease: Lease) -> impl Future<Output = kube::Result<Lease>> + Send;

    fn get_gpu_node(&self, name: &str) -> impl Future<Output = kube::Result<Option<GpuNode>>> + Send;

    /// Gives the pod a new resource version and returns it, if the pod is at `version` or none is given. That makes
    /// the scheduler retry the pod, and makes any Binding for it that is still in flight fail.
    fn touch(&self, pod: &Key, version: Option<u64>) -> impl Future<Output = kube::Result<u64>> + Send;

    fn create_binding(&self, binding: Binding) -> impl Future<Output = kube::Result<()>> + Send;
}

/// Whether a request failed because its object had changed or was gone. Nothing was written then.
pub fn is_outdated(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if matches!(status.code, 404 | 409))
}

/// Sets the node and the annotations that go with it in one write, on condition that the pod has not changed.
pub fn binding(pod: &PodInfo, compute_limit: Option<u32>, is_quarantined: bool) -> Binding {
    let quarantined = is_quarantined.then(|| (QUARANTINED_ANNOTATION.into(), "true".into()));
    let plan = (!pod.plan.is_empty()).then(|| (PLANNED_GPU_ANNOTATION.into(), pod.plan.to_string()));
    let compute_limit = compute_limit.map(|percent| (COMPUTE_LIMIT_ANNOTATION.into(), percent.to_string()));
    let metadata = ObjectMeta {
        namespace: Some(pod.key.namespace.clone()),
        name: Some(pod.key.name.clone()),
        uid: Some(pod.uid.clone()),
        resource_version: Some(pod.version.to_string()),
        annotations: Some(plan.into_iter().chain(compute_limit).chain(quarantined).collect()),
        ..ObjectMeta::default()
    };
    Binding { metadata, target: ObjectReference { name: pod.node.clone(), ..ObjectReference::default() } }
}

#[derive(Clone)]
pub struct ApiServer {
    client: Client,
    recorder: Recorder,
}

impl ApiServer {
    pub fn new(client: Client) -> Self {
        Self { recorder: Recorder::new(client.clone(), "gpushare".into()), client }
    }

    /// Records in the pod that room is being made for it on `node`. Returns its new resource version.
    pub async fn nominate(&self, pod: &PodInfo, node: &str) -> kube::Result<u64> {
        let annotations = json!({NOMINATED_NODE_ANNOTATION: node, NOMINATED_GPUS_ANNOTATION: null});
        self.patch(&pod.key, json!({"resourceVersion": pod.version.to_string(), "annotations": annotations})).await
    }

    /// Fails if a disruption budget forbids it.
    pub async fn evict(&self, victim: &PodInfo, dry_run: bool) -> kube::Result<()> {
        let preconditions = Some(Preconditions { uid: Some(victim.uid.clone()), resource_version: None });
        let params = EvictParams {
            delete_options: Some(DeleteParams { preconditions, ..DeleteParams::default() }),
            post_options: PostParams { dry_run, field_manager: None },
        };
        self.pods(&victim.key).evict(&victim.key.name, &params).await.map(drop)
    }

    /// The event names the preemptor by UID, since the victim's owner may have no right to see another namespace.
    pub async fn record_preemption(&self, victim: &PodInfo, preemptor: &PodInfo, node: &str) -> kube::Result<()> {
        let uid = &preemptor.uid;
        let event = Event {
            type_: EventType::Normal,
            reason: EventReason::Preempted.to_string(),
            action: "Preempting".into(),
            note: Some(format!("Preempted by pod {uid} of higher priority, to make room on a GPU of node {node}")),
            secondary: None,
        };
        let regarding = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(victim.key.namespace.clone()),
            name: Some(victim.key.name.clone()),
            uid: Some(victim.uid.clone()),
            ..ObjectReference::default()
        };
        self.recorder.publish(&event, &regarding).await
    }

    fn pods(&self, pod: &Key) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &pod.namespace)
    }

    /// Patches through the status subresource, which every scheduler may write. The right to patch pods themselves
    /// would also let placement change their images.
    async fn patch(&self, pod: &Key, metadata: Value) -> kube::Result<u64> {
        let patch = Patch::Merge(json!({"metadata": metadata}));
        let patched = self.pods(pod).patch_status(&pod.name, &PatchParams::default(), &patch).await?;
        Ok(pod_info::version(&patched))
    }
}

impl BindApi for ApiServer {
    async fn get_lease(&self, name: &str) -> kube::Result<Option<Lease>> {
        Api::default_namespaced(self.client.clone()).get_opt(name).await
    }

    async fn put_lease(&self, lease: Lease) -> kube::Result<Lease> {
        let leases = Api::<Lease>::default_namespaced(self.client.clone());
        match lease.metadata.resource_version {
            Some(_) => leases.replace(&lease.name_any(), &PostParams::default(), &lease).await,
            None => leases.create(&PostParams::default(), &lease).await,
        }
    }

    async fn get_gpu_node(&self, name: &str) -> kube::Result<Option<GpuNode>> {
        Api::all(self.client.clone()).get_opt(name).await
    }

    async fn touch(&self, pod: &Key, version: Option<u64>) -> kube::Result<u64> {
        let mut metadata = json!({"annotations": {RETRY_ANNOTATION: Timestamp::now().to_string()}});
        if let Some(version) = version {
            metadata["resourceVersion"] = version.to_string().into();
        }
        self.patch(pod, metadata).await
    }

    async fn create_binding(&self, binding: Binding) -> kube::Result<()> {
        let pod = Key::of(&binding.metadata);
        let (pods, params) = (self.pods(&pod), PostParams::default());
        pods.create_subresource::<_, Value>("binding", &pod.name, &params, &binding).await.map(drop)
    }
}
