//! Runs a kube-rs `Controller` over an [`Index`]. It calls a reconcile function for each key that the index marks
//! dirty. The calls are queued, never run two at once for one key, and are retried with back-off.
//!
//! A `Controller` normally watches and stores whole objects. Ours watch every pod of the cluster, which would take too
//! much memory, so its store holds only names and the reconcilers read the index.

use std::{
    collections::HashMap,
    fmt::Debug,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{Stream, StreamExt, stream};
use kube::{
    Resource,
    core::{ObjectMeta, PartialObjectMeta, PartialObjectMetaExt},
};
use kube_runtime::{
    Controller, WatchStreamExt,
    controller::{Action, Config},
    reflector::{self, Store},
    watcher::Event,
};
use tokio::time::sleep;
use tracing::warn;

use crate::watch::Key;

/// How often dirty keys are queued, so that a burst of changes to one object costs one reconcile. The controller's own
/// debounce would not do: it never fires for an object that keeps changing.
const BATCH_INTERVAL: Duration = Duration::from_secs(1);
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// What a controller knows of its objects. The watches keep it up to date.
pub trait Index: Send + 'static {
    fn keys(&self) -> impl ExactSizeIterator<Item = &Key>;

    fn contains(&self, key: &Key) -> bool;

    /// The keys that may need reconciling, each once since it last changed.
    fn take_dirty(&mut self) -> Vec<Key>;
}

#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct ReconcileError(anyhow::Error);

/// For each key whose last reconcile failed, how long its retry was delayed.
type Backoffs = Mutex<HashMap<Key, Duration>>;

/// Runs until it is dropped, which also cancels the reconciles that are under way. `K` is the kind that the keys name.
pub async fn run<K, F>(index: Arc<Mutex<impl Index>>, concurrency: u16, reconcile: impl Fn(Key) -> F)
where
    K: Resource<DynamicType = ()> + Clone + Debug + Send + Sync + 'static,
    F: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    let (store, writer) = reflector::store::<PartialObjectMeta<K>>();
    let triggers = reflector::reflector(writer, events(index, store.clone()).map(Ok)).applied_objects();
    let reconcile = |object: Arc<PartialObjectMeta<K>>, backoffs: Arc<Backoffs>| {
        let key = Key::of(&object.metadata);
        let attempt = reconcile(key.clone());
        async move {
            attempt.await.map_err(ReconcileError)?;
            backoffs.lock().unwrap().remove(&key);
            Ok(Action::await_change())
        }
    };
    let retry = |object: Arc<PartialObjectMeta<K>>, error: &ReconcileError, backoffs: Arc<Backoffs>| {
        let (key, mut backoffs) = (Key::of(&object.metadata), backoffs.lock().unwrap());
        let delay = backoffs.get(&key).map_or(MIN_BACKOFF, |last| MAX_BACKOFF.min(*last * 2));
        warn!("cannot reconcile {} {key}; trying again in {delay:?}: {error}", K::kind(&()));
        backoffs.insert(key, delay);
        Action::requeue(delay)
    };
    let controller = Controller::for_stream(triggers, store).with_config(Config::default().concurrency(concurrency));
    controller.run(reconcile, retry, Arc::default()).for_each(async |_| {}).await;
}

/// What a watch on the index would deliver: every key, and then each interval's changes.
fn events<K: Resource<DynamicType = ()> + Clone + Send + Sync + 'static>(
    index: Arc<Mutex<impl Index>>,
    store: Store<PartialObjectMeta<K>>,
) -> impl Stream<Item = Event<PartialObjectMeta<K>>> + Send + 'static {
    let all: Vec<_> = {
        let mut index = index.lock().unwrap();
        index.take_dirty();
        index.keys().map(|key| Event::InitApply(name_only(key))).collect()
    };
    let changes = stream::repeat(()).then(|()| sleep(BATCH_INTERVAL)).flat_map(move |()| {
        let mut index = index.lock().unwrap();
        let mut events: Vec<_> = index.take_dirty().iter().map(|key| Event::Apply(name_only(key))).collect();
        if store.len() > index.keys().len() {
            let gone = store.state().into_iter().filter(|object| !index.contains(&Key::of(&object.metadata)));
            events.extend(gone.map(|object| Event::Delete(Arc::unwrap_or_clone(object))));
        }
        stream::iter(events)
    });
    stream::iter([Event::Init]).chain(stream::iter(all)).chain(stream::iter([Event::InitDone])).chain(changes)
}

fn name_only<K: Resource<DynamicType = ()>>(key: &Key) -> PartialObjectMeta<K> {
    let namespace = Some(key.namespace.clone()).filter(|namespace| !namespace.is_empty());
    ObjectMeta { namespace, name: Some(key.name.clone()), ..ObjectMeta::default() }.into_response_partial()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use k8s_openapi::api::core::v1::Node;
    use tokio::{sync::mpsc, time::Instant};

    use super::*;

    #[derive(Default)]
    struct Names {
        keys: BTreeSet<Key>,
        dirty: Vec<Key>,
    }

    impl Index for Names {
        fn keys(&self) -> impl ExactSizeIterator<Item = &Key> {
            self.keys.iter()
        }

        fn contains(&self, key: &Key) -> bool {
            self.keys.contains(key)
        }

        fn take_dirty(&mut self) -> Vec<Key> {
            std::mem::take(&mut self.dirty)
        }
    }

    /// A controller over the node `a`, and the second of the paused clock at which each reconcile began.
    fn start(fails: bool) -> (Arc<Mutex<Names>>, mpsc::UnboundedReceiver<u64>) {
        let index = Arc::new(Mutex::new(Names { keys: [Key::new("", "a")].into(), dirty: Vec::new() }));
        let ((sender, calls), began) = (mpsc::unbounded_channel(), Instant::now());
        tokio::spawn(run::<Node, _>(index.clone(), 1, move |_| {
            sender.send(began.elapsed().as_secs()).unwrap();
            async move { if fails { anyhow::bail!("refused") } else { Ok(()) } }
        }));
        (index, calls)
    }

    fn received(calls: &mut mpsc::UnboundedReceiver<u64>) -> Vec<u64> {
        std::iter::from_fn(|| calls.try_recv().ok()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn an_object_that_keeps_changing_is_reconciled_once_a_second_and_an_idle_one_never() {
        let (index, mut calls) = start(false);
        for _ in 0..25 {
            sleep(Duration::from_millis(100)).await;
            index.lock().unwrap().dirty = vec![Key::new("", "a")];
        }
        sleep(Duration::from_secs(60)).await;
        assert_eq!(received(&mut calls), [0, 1, 2, 3]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_is_retried_with_back_off_until_the_object_is_gone() {
        let (index, mut calls) = start(true);
        sleep(Duration::from_secs(100)).await;
        assert_eq!(received(&mut calls), [0, 1, 3, 7, 15, 31, 61, 91]);
        index.lock().unwrap().keys.clear();
        sleep(Duration::from_secs(100)).await;
        assert_eq!(received(&mut calls), [0; 0]);
    }
}
