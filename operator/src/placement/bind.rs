//! *bind*: keeps the room, waits for the bind rule, and writes the binding in its turn.

use std::{fmt, sync::Arc, time::Duration};

use gpushare_api::GpuNode;
use kube::{Api, Client};
use serde::Deserialize;
use tokio::{
    sync::Mutex,
    time::{Instant, timeout, timeout_at},
};

use super::{
    claim::{Guest, Stage},
    cluster,
    desk::{Desk, State},
    refusal::Refusal,
    turn::Turn,
};
use crate::watch::Key;

/// Shorter than the time limit of a request, so that the scheduler learns the reason.
const PATIENCE: Duration = Duration::from_secs(7);
/// A bind that has queued for longer gives up. Cut off in its turn, it would cost the next one a take-over.
const LONGEST_QUEUE: Duration = Duration::from_secs(5);

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Request {
    pod_name: String,
    pod_namespace: String,
    #[serde(rename = "PodUID")]
    pod_uid: String,
    node: String,
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{} to {}", self.pod_namespace, self.pod_name, self.node)
    }
}

/// The scheduler tries the pod again after any of these.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the GPU's room was taken meanwhile ({0:?}); trying again")]
    Refused(Refusal),
    #[error("the pod is gone or is already bound")]
    NotWaiting,
    #[error("the node has not yet admitted the GPU pods before this one, or the API server is slow; trying again")]
    TimedOut,
    #[error("cannot {0}: {1}")]
    Api(&'static str, kube::Error),
}

pub struct Binder {
    client: Client,
    desk: Arc<Desk>,
    /// Empty whenever the outcome of this process's last binding is not known.
    turn: Mutex<Option<Turn>>,
}

/// Gives the room back unless the binding is known to be written, also when the request is dropped half way.
struct Reservation<'a> {
    desk: &'a Desk,
    key: Key,
    uid: &'a str,
    bound: bool,
}

impl Reservation<'_> {
    fn guest<'s>(&self, state: &'s State) -> Option<&'s Arc<Guest>> {
        state.ledger.guest(&self.key).filter(|guest| guest.uid == self.uid)
    }

    fn renew(&self, state: &mut State, node: &str) -> Result<(), Error> {
        self.guest(state).filter(|guest| !guest.leaving).ok_or(Error::NotWaiting)?;
        state.waiting.forget(&self.key);
        state.ledger.reserve(&self.key, node).ok_or(Error::NotWaiting)?.map_err(Error::Refused)
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.desk.write(|state| {
            if !self.bound && self.guest(state).is_some() {
                state.ledger.release(&self.key);
            }
        });
    }
}

impl Binder {
    pub fn new(client: Client, desk: Arc<Desk>) -> Self {
        Self { client, desk, turn: Mutex::default() }
    }

    pub async fn bind(&self, request: &Request) -> Result<(), Error> {
        timeout(PATIENCE, self.try_bind(request)).await.map_err(|_| Error::TimedOut)?
    }

    async fn try_bind(&self, request: &Request) -> Result<(), Error> {
        let (desk, node) = (&*self.desk, request.node.as_str());
        let (key, last_turn) = (Key::new(&request.pod_namespace, &request.pod_name), Instant::now() + LONGEST_QUEUE);
        desk.until(|state| state.ledger.guest(&key).is_some_and(|guest| guest.uid == request.pod_uid)).await;
        if desk.read().ledger.guest(&key).is_some_and(|guest| guest.stage != Stage::Waiting) {
            return Err(Error::NotWaiting);
        }
        let mut reservation = Reservation { desk, key: key.clone(), uid: &request.pod_uid, bound: false };
        loop {
            desk.write(|state| reservation.renew(state, node))?;
            let queue = async {
                desk.until(|state| state.ledger.is_clear(&key)).await;
                self.turn.lock().await
            };
            let mut slot = timeout_at(last_turn, queue).await.map_err(|_| Error::TimedOut)?;
            let turn = match slot.take() {
                Some(turn) => turn,
                None => self.take_over(&key).await?,
            };
            let sent = desk.write(|state| {
                reservation.renew(state, node)?;
                Ok(if state.ledger.is_clear(&key) { state.ledger.send(&key) } else { None })
            });
            let Ok(Some(guest)) = sent else {
                *slot = Some(turn);
                sent?;
                continue;
            };
            let (turn, open) = tokio::join!(turn.announce(&self.client, &guest), self.is_open(node, &guest));
            let turn = match turn {
                Ok(turn) => turn,
                Err(error) if cluster::is_outdated(&error) => continue,
                Err(error) => return Err(Error::Api("write the Lease that orders binds", error)),
            };
            if !open? {
                *slot = Some(turn);
                return Err(Error::Refused(Refusal::NotServing));
            }
            let compute_limit = desk.read().ledger.compute_limit(&guest);
            match cluster::bind(&self.client, &guest, compute_limit).await {
                Ok(()) => reservation.bound = true,
                Err(error) if cluster::is_outdated(&error) => {}
                Err(error) => return Err(Error::Api("write the binding", error)),
            }
            *slot = Some(turn);
            drop(slot);
            if reservation.bound {
                return Ok(());
            }
            desk.until(|state| reservation.guest(state).is_none_or(|now| now.version != guest.version)).await;
        }
    }

    /// The watch brings changes in order, so once it shows a change made now, it has shown all earlier bindings.
    async fn take_over(&self, key: &Key) -> Result<Turn, Error> {
        let turn = Turn::take_over(&self.client).await.map_err(|error| Error::Api("take over binding", error))?;
        let now = cluster::touch(&self.client, key, None).await.map_err(|error| Error::Api("touch the pod", error))?;
        self.desk.until(|state| state.pods_version >= now).await;
        Ok(turn)
    }

    /// Read live: a plugin stops soon after it closes its node, and a pod that arrives later fails for good.
    async fn is_open(&self, node: &str, guest: &Guest) -> Result<bool, Error> {
        if guest.plan.is_empty() {
            return Ok(true);
        }
        let read = Api::<GpuNode>::all(self.client.clone()).get_opt(node).await;
        let node = read.map_err(|error| Error::Api("read the GpuNode", error))?;
        Ok(node.and_then(|node| node.status).is_some_and(|status| status.is_open()))
    }
}
