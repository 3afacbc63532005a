//! The extender's HTTP routes. Each decodes a request of the scheduler, calls [`extender`] or the [`Binder`], and
//! counts the result.

use std::{sync::Arc, time::Instant};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    middleware::from_fn_with_state,
    routing::post,
};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tracing::info;

use super::{
    api_server::ApiServer,
    bind::{BIND_TIMEOUT, BindError, Binder, ExtenderBindingArgs, QUEUE_TIMEOUT},
    cache::{self, Cache},
    extender::{
        self, ExtenderArgs, ExtenderFilterResult, ExtenderPreemptionArgs, ExtenderPreemptionResult, HostPriority,
    },
    metrics::Metrics,
};
use crate::request_limits::{self, RequestLimits};

struct Handlers {
    cache: Arc<Cache>,
    binder: Binder<ApiServer>,
    metrics: Metrics,
}

impl Handlers {
    /// A request that arrives before the cache is synced waits for it, which is quicker than the scheduler's retry.
    async fn begin(&self) -> Instant {
        let started = Instant::now();
        self.cache.until(cache::CacheState::is_synced).await;
        started
    }
}

pub fn routes(cache: Arc<Cache>, binder: Binder<ApiServer>, metrics: Metrics, registry: &mut Registry) -> Router {
    Router::new()
        .route("/filter", post(filter))
        .route("/prioritize", post(prioritize))
        .route("/preempt", post(preempt))
        .route("/bind", post(bind))
        .layer(DefaultBodyLimit::max(request_limits::MAX_BODY_BYTES as usize))
        .layer(from_fn_with_state(Arc::new(RequestLimits::new(registry)), request_limits::enforce))
        .with_state(Arc::new(Handlers { cache, binder, metrics }))
}

async fn filter(State(handlers): State<Arc<Handlers>>, Json(args): Json<ExtenderArgs>) -> Json<ExtenderFilterResult> {
    let started = handlers.begin().await;
    let answer = handlers.cache.write(|state| {
        state.dirty = true;
        extender::filter(&state.cluster, &mut state.queue, args, Instant::now())
    });
    handlers.metrics.answered("filter", if answer.node_names.is_empty() { "refused" } else { "ok" }, started);
    Json(answer)
}

async fn prioritize(State(handlers): State<Arc<Handlers>>, Json(args): Json<ExtenderArgs>) -> Json<Vec<HostPriority>> {
    let started = handlers.begin().await;
    let answer = extender::prioritize(&handlers.cache.read().cluster, args);
    handlers.metrics.answered("prioritize", "ok", started);
    Json(answer)
}

async fn preempt(
    State(handlers): State<Arc<Handlers>>,
    Json(args): Json<ExtenderPreemptionArgs>,
) -> Json<ExtenderPreemptionResult> {
    let started = handlers.begin().await;
    let answer = handlers
        .cache
        .write(|state| extender::preempt(&state.cluster, &mut state.queue, &state.budgets, args, Instant::now()));
    let result = if answer.node_name_to_meta_victims.is_empty() { "refused" } else { "ok" };
    handlers.metrics.answered("preempt", result, started);
    Json(answer)
}

async fn bind(State(handlers): State<Arc<Handlers>>, Json(args): Json<ExtenderBindingArgs>) -> Json<Value> {
    let started = handlers.begin().await;
    let bind = handlers.binder.bind(&args, sleep(QUEUE_TIMEOUT));
    let outcome = timeout(BIND_TIMEOUT, bind).await.unwrap_or(Err(BindError::TimedOut));
    let result = match &outcome {
        Ok(()) => "ok",
        Err(BindError::DoesNotFit(_) | BindError::NotPending) => "refused",
        Err(BindError::TimedOut | BindError::Api(..)) => "error",
    };
    handlers.metrics.answered("bind", result, started);
    let error = outcome.err().map(|error| error.to_string()).inspect(|error| info!("did not bind {args}: {error}"));
    Json(json!({"Error": error.unwrap_or_default()}))
}
