//! Carries out what [`super::waiting`] finds: wakes waiting pods, and ends others for them.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::ObjectReference;
use kube::{
    Client,
    runtime::events::{Event, EventType, Recorder},
};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{
    claim::Guest,
    cluster,
    desk::{Desk, State},
    metrics::Metrics,
    preemption::Victims,
    waiting::Step,
};

/// Changes are gathered for this long. By then the scheduler has often filled a free seat unasked.
const PAUSE: Duration = Duration::from_millis(100);
/// A look holds up the scheduler's questions, so after a long one the pause is this many times as long as it was.
const PAUSE_PER_LOOK: u32 = 4;
const TICK: Duration = Duration::from_secs(1);
const STEP_LIMIT: Duration = Duration::from_secs(10);

/// Runs for ever.
pub async fn attend(client: &Client, desk: &Desk, metrics: &Metrics) {
    let recorder = Recorder::new(client.clone(), "gpushare".into());
    desk.until(State::is_synced).await;
    loop {
        let began = Instant::now();
        let (steps, revision, has_timers) = desk.write(|state| {
            state.stirred = false;
            let steps = state.waiting.steps(&mut state.ledger, &state.budgets, Instant::now());
            metrics.waiting_pods.set(state.waiting.count() as i64);
            (steps, state.ledger.revision(), state.waiting.has_timers())
        });
        let pause = PAUSE.max(began.elapsed() * PAUSE_PER_LOOK);
        if steps.is_empty() {
            let change = desk.until(|state| state.stirred || state.ledger.revision() != revision);
            let _ = timeout(if has_timers { TICK } else { Duration::MAX }, change).await;
        }
        for step in &steps {
            let work = async {
                match step {
                    Step::Wake(guest) => wake(client, desk, guest).await,
                    Step::Preempt { guest, node, victims } => {
                        preempt(client, desk, &recorder, metrics, guest, node, victims).await
                    }
                }
            };
            match timeout(STEP_LIMIT, work).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) if cluster::is_outdated(&error) => {}
                Ok(Err(error)) => {
                    let (Step::Wake(guest) | Step::Preempt { guest, .. }) = step;
                    warn!(%error, "cannot wake or make room for {}; trying again", guest.key);
                    match step {
                        Step::Wake(_) => sleep(TICK).await,
                        _ => desk.write(|state| state.waiting.mark_preemption_failed(&guest.key, Instant::now())),
                    }
                }
                Err(_) => warn!("the API server is slow to attend to a waiting pod; trying again"),
            }
        }
        sleep(pause).await;
    }
}

async fn wake(client: &Client, desk: &Desk, guest: &Guest) -> kube::Result<()> {
    let started = Instant::now();
    cluster::touch(client, &guest.key, Some(guest.version)).await?;
    desk.write(|state| state.waiting.mark_woken(&guest.key, started));
    Ok(())
}

/// The nomination is written first, so that the room is kept even if this process stops after the first eviction.
async fn preempt(
    client: &Client,
    desk: &Desk,
    recorder: &Recorder,
    metrics: &Metrics,
    guest: &Guest,
    node: &str,
    victims: &Victims,
) -> kube::Result<()> {
    // No pod ends unless all may.
    for victim in victims {
        cluster::evict(client, victim, true).await?;
    }
    desk.write(|state| state.ledger.set_lapsed(&guest.key, false));
    let nominated = cluster::nominate(client, guest, node).await?;
    for victim in victims {
        cluster::evict(client, victim, false).await?;
        metrics.preempted_pods.inc();
        info!("ended {} to make room for {} on {node}", victim.key, guest.key);
        // The victim's owner may have no right to know the other namespace's names.
        let note = format!("Preempted by pod {} of higher priority, to make room on a GPU of node {node}", guest.uid);
        let event = Event {
            type_: EventType::Normal,
            reason: "Preempted".into(),
            action: "Preempting".into(),
            note: Some(note),
            secondary: None,
        };
        if let Err(error) = recorder.publish(&event, &reference(victim)).await {
            warn!(%error, "cannot record the preemption of {}", victim.key);
        }
    }
    // The next decision must know of this one.
    let is_shown = |state: &State, victim: &Guest| {
        state.ledger.guest(&victim.key).is_none_or(|now| now.leaving || now.uid != victim.uid)
    };
    desk.until(|state| state.pods_version >= nominated && victims.iter().all(|victim| is_shown(state, victim))).await;
    Ok(())
}

fn reference(guest: &Guest) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Pod".into()),
        namespace: Some(guest.key.namespace.clone()),
        name: Some(guest.key.name.clone()),
        uid: Some(guest.uid.clone()),
        ..ObjectReference::default()
    }
}
