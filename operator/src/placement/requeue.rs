//! Carries out the steps that [`super::queue`] decides: makes the scheduler retry pending pods, and evicts pods for
//! them.

use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{
    api_server::{self, ApiServer, BindApi},
    cache::{Cache, CacheState},
    metrics::Metrics,
    pod_info::PodInfo,
    preemption::Victims,
    queue::Step,
};

/// The shortest time between two passes over the queue. By then the scheduler has often used free capacity by itself.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// A pass locks the cache and so delays the scheduler's requests. After a long one, wait this many times as long as it
/// took.
const IDLE_TIME_PER_PASS: u32 = 4;
const TIMER_INTERVAL: Duration = Duration::from_secs(1);
const STEP_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs for ever.
pub async fn run(api: &ApiServer, cache: &Cache, metrics: &Metrics) {
    cache.until(CacheState::is_synced).await;
    loop {
        let began = Instant::now();
        let (steps, revision, idle_time) = cache.write(|state| {
            state.dirty = false;
            let steps = state.queue.steps(&mut state.cluster, &state.budgets, Instant::now());
            metrics.waiting_pods.set(state.queue.count() as i64);
            let timer = state.queue.has_timers().then_some(TIMER_INTERVAL);
            let search = state.queue.next_search().map(|at| at.saturating_duration_since(Instant::now()));
            (steps, state.cluster.revision(), timer.into_iter().chain(search).min().unwrap_or(Duration::MAX))
        });
        let pause = MIN_INTERVAL.max(began.elapsed() * IDLE_TIME_PER_PASS);
        if steps.is_empty() {
            let change = cache.until(|state| state.dirty || state.cluster.revision() != revision);
            let _ = timeout(idle_time, change).await;
        }
        for step in &steps {
            let work = async {
                match step {
                    Step::Requeue(pod) => requeue(api, cache, pod).await,
                    Step::Preempt { pod, node, victims } => preempt(api, cache, metrics, pod, node, victims).await,
                }
            };
            match timeout(STEP_TIMEOUT, work).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) if api_server::is_outdated(&error) => {}
                Ok(Err(error)) => {
                    let (Step::Requeue(pod) | Step::Preempt { pod, .. }) = step;
                    warn!(%error, "cannot requeue or make room for {}; trying again", pod.key);
                    match step {
                        Step::Requeue(_) => sleep(TIMER_INTERVAL).await,
                        _ => cache.write(|state| state.queue.mark_preemption_failed(&pod.key, Instant::now())),
                    }
                }
                Err(_) => warn!("the API server timed out on a request about a pending pod; trying again"),
            }
        }
        sleep(pause).await;
    }
}

async fn requeue(api: &ApiServer, cache: &Cache, pod: &PodInfo) -> kube::Result<()> {
    let started = Instant::now();
    api.touch(&pod.key, Some(pod.version)).await?;
    cache.write(|state| state.queue.mark_requeued(&pod.key, started));
    Ok(())
}

/// The nomination is written first, so that the capacity stays reserved even if this process stops after the first
/// eviction.
async fn preempt(
    api: &ApiServer,
    cache: &Cache,
    metrics: &Metrics,
    pod: &PodInfo,
    node: &str,
    victims: &Victims,
) -> kube::Result<()> {
    // A dry run first, so that no pod is evicted unless all can be.
    for victim in victims {
        api.evict(victim, true).await?;
    }
    cache.write(|state| state.cluster.set_nomination_expired(&pod.key, false));
    let nominated = api.nominate(pod, node).await?;
    for victim in victims {
        api.evict(victim, false).await?;
        metrics.preempted_pods.inc();
        info!("evicted {} to make room for {} on {node}", victim.key, pod.key);
        if let Err(error) = api.record_preemption(victim, pod, node).await {
            warn!(%error, "cannot record the preemption of {}", victim.key);
        }
    }
    // Wait until the cache shows all this, or the next pass would preempt again.
    let is_shown = |state: &CacheState, victim: &PodInfo| {
        state.cluster.pod(&victim.key).is_none_or(|now| now.terminating || now.uid != victim.uid)
    };
    cache.until(|state| state.pods_version >= nominated && victims.iter().all(|victim| is_shown(state, victim))).await;
    Ok(())
}
