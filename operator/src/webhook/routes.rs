//! The webhook's routes: each turns an AdmissionReview into a call of a pure function, and back.

use std::{sync::Arc, time::Instant};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    middleware::from_fn_with_state,
    routing::post,
};
use gpushare_api::{GpuShare, mistake, workload::Workload};
use k8s_openapi::{
    ByteString,
    api::{
        apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
        batch::v1::{CronJob, Job},
        core::v1::{Pod, ResourceQuota},
    },
};
use kube::core::ObjectMeta;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Registry, Unit},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{namespace_cache::NamespaceCache, offered_resources::OfferedResources};
use crate::{
    admission::{self, Admitted, Refusal, Settings, deletion, warnings},
    controllers::Indexes,
    request_limits::{self, RequestLimits},
    watch::Key,
};

pub struct Reviewer {
    pub settings: Settings,
    pub namespaces: Arc<NamespaceCache>,
    pub resources: Arc<OfferedResources>,
    pub indexes: Indexes,
}

struct Context {
    reviewer: Reviewer,
    outcomes: Family<[(&'static str, &'static str); 1], Counter>,
    durations: Histogram,
}

/// Our own type, since kube's would send the patch as a list of numbers: four times the size, and slow for the API
/// server to read.
#[derive(Deserialize)]
struct Review<R> {
    request: R,
}

#[derive(Deserialize)]
struct Write<K> {
    uid: String,
    namespace: String,
    object: K,
}

/// An object that is checked for mistakes.
#[derive(Deserialize)]
#[serde(tag = "kind")]
enum Applied {
    Pod(Box<Pod>),
    Deployment(Box<Deployment>),
    StatefulSet(Box<StatefulSet>),
    DaemonSet(Box<DaemonSet>),
    ReplicaSet(Box<ReplicaSet>),
    Job(Box<Job>),
    CronJob(Box<CronJob>),
    GpuShare(Box<GpuShare>),
    ResourceQuota(Box<ResourceQuota>),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Deletion {
    uid: String,
    old_object: Deleted,
}

/// A request whose object does not matter.
#[derive(Deserialize)]
struct AnyRequest {
    uid: String,
}

#[derive(Deserialize)]
struct Deleted {
    metadata: ObjectMeta,
}

pub fn routes(reviewer: Reviewer, registry: &mut Registry) -> Router {
    let (outcomes, durations) = (Family::default(), Histogram::new(exponential_buckets(0.000_156_25, 2.0, 14)));
    registry.register("admissions", "Pods reviewed, by outcome: Admitted or the cause of refusal", outcomes.clone());
    registry.register_with_unit("admission_duration", "Time to decide on a pod", Unit::Seconds, durations.clone());
    Router::new()
        .route("/pods", post(new_pod))
        .route("/mistakes", post(mistakes))
        .route("/share-deletion", post(share_deletion))
        .route("/uninstall", post(uninstall))
        .layer(DefaultBodyLimit::max(request_limits::MAX_BODY_BYTES as usize))
        .layer(from_fn_with_state(
            Arc::new(RequestLimits::new(registry.sub_registry_with_prefix("webhook"))),
            request_limits::enforce,
        ))
        .with_state(Arc::new(Context { reviewer, outcomes, durations }))
}

async fn new_pod(
    State(context): State<Arc<Context>>,
    Json(Review { request }): Json<Review<Write<Pod>>>,
) -> Json<Value> {
    let (started, pod) = (Instant::now(), &request.object);
    let Reviewer { settings, namespaces, .. } = &context.reviewer;
    let objects = namespaces.objects(&request.namespace, admission::share_name(pod)).await;
    let decision = objects.and_then(|objects| admission::admit(pod, &objects, settings));
    context
        .outcomes
        .get_or_create(&[("outcome", decision.as_ref().map_or_else(Refusal::reason, |_| "Admitted"))])
        .inc();
    context.durations.observe(started.elapsed().as_secs_f64());
    let response = match decision {
        Ok(Admitted { patch, warnings }) => {
            let patch = ByteString(patch.to_string().into_bytes());
            json!({"allowed": true, "patchType": "JSONPatch", "patch": patch, "warnings": warnings})
        }
        Err(refusal) => refused(refusal.to_string()),
    };
    answer(request.uid, response)
}

async fn mistakes(State(context): State<Arc<Context>>, Json(review): Json<Review<Write<Applied>>>) -> Json<Value> {
    let Write { uid, namespace, object } = review.request;
    answer(uid, json!({"allowed": true, "warnings": warnings_for(object, &namespace, &context.reviewer).await}))
}

async fn warnings_for(object: Applied, namespace: &str, reviewer: &Reviewer) -> Vec<String> {
    let Reviewer { settings, namespaces, resources, .. } = reviewer;
    let texts = |mistakes: Vec<mistake::Mistake>| mistakes.iter().map(ToString::to_string).collect();
    let workload: Workload = match object {
        Applied::GpuShare(share) => return texts(mistake::in_share(&share.spec)),
        Applied::ResourceQuota(quota) => return texts(mistake::in_quota(&quota, &settings.whole_gpu_resource)),
        Applied::Pod(object) => (*object).into(),
        Applied::Deployment(object) => (*object).into(),
        Applied::StatefulSet(object) => (*object).into(),
        Applied::DaemonSet(object) => (*object).into(),
        Applied::ReplicaSet(object) => (*object).into(),
        Applied::Job(object) => (*object).into(),
        Applied::CronJob(object) => (*object).into(),
    };
    let Ok(objects) = namespaces.objects(namespace, admission::share_name(&workload.pod)).await else {
        return Vec::new();
    };
    warnings::for_workload(&workload, &objects, settings, &|resource| resources.is_unoffered(resource))
}

async fn share_deletion(State(context): State<Arc<Context>>, Json(review): Json<Review<Deletion>>) -> Json<Value> {
    let share = Key::of(&review.request.old_object.metadata);
    let counts = context.reviewer.indexes.shares().counts(&share);
    let warning = deletion::share_warning(&share.name, counts.running + counts.waiting);
    answer(review.request.uid, json!({"allowed": true, "warnings": warning.as_slice()}))
}

async fn uninstall(State(context): State<Arc<Context>>, Json(review): Json<Review<AnyRequest>>) -> Json<Value> {
    let refusal = deletion::uninstall_refusal(context.reviewer.indexes.nodes().mps_clients());
    answer(review.request.uid, refusal.map_or(json!({"allowed": true}), refused))
}

fn refused(message: String) -> Value {
    json!({"allowed": false, "status": {"code": 403, "reason": "Forbidden", "message": message}})
}

fn answer(uid: String, mut response: Value) -> Json<Value> {
    response["uid"] = uid.into();
    Json(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}
