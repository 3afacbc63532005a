//! A watch as a stream of changes. It stores no object, so each reader keeps only the few fields that it needs.

use std::{collections::HashMap, fmt};

use futures::{Stream, StreamExt, stream};
pub use gpushare_api::key::Key;
use kube::{
    Api, Client, Resource,
    core::DeserializeGuard,
    runtime::{
        WatchStreamExt,
        watcher::{Config, Event, watcher},
    },
};
use serde::de::DeserializeOwned;
use tracing::warn;

/// A list holds one page of whole objects at a time, which sets the peak of memory at start.
const PAGE_SIZE: u32 = 200;

#[derive(Debug, PartialEq)]
pub enum Change<K> {
    /// The object is new or has changed. It may be another object of the same name, with no `Gone` between.
    Set(Key, K),
    /// The object was deleted, has left the selection, or cannot be read.
    Gone(Key),
    /// Every object that exists has been reported. It comes again after each break in the watch.
    Synced,
}

/// The changes to the selected objects of all namespaces. It never ends: it retries and lists again as needed.
pub fn changes<K>(client: &Client, selection: Config) -> impl Stream<Item = Change<K>> + Send + use<K>
where
    K: Resource<DynamicType = ()> + Clone + fmt::Debug + DeserializeOwned + Send + 'static,
{
    changes_in(Api::all(client.clone()), selection)
}

/// As [`changes`], within what `api` covers.
pub fn changes_in<K>(api: Api<DeserializeGuard<K>>, selection: Config) -> impl Stream<Item = Change<K>> + Send + use<K>
where
    K: Resource<DynamicType = ()> + Clone + fmt::Debug + DeserializeOwned + Send + 'static,
{
    changes_and_lists(api, selection).map(|(change, _)| change)
}

/// As [`changes_in`], and also says whether each change is part of a list. A list is not in the order of time.
pub fn changes_and_lists<K>(
    api: Api<DeserializeGuard<K>>,
    selection: Config,
) -> impl Stream<Item = (Change<K>, bool)> + Send + use<K>
where
    K: Resource<DynamicType = ()> + Clone + fmt::Debug + DeserializeOwned + Send + 'static,
{
    let mut known = Known::default();
    watcher(api, selection.page_size(PAGE_SIZE)).default_backoff().flat_map(move |event| {
        let event = event.inspect_err(|error| warn!(%error, "cannot watch {}; trying again", K::plural(&())));
        let listed = matches!(event, Ok(Event::InitApply(_) | Event::InitDone));
        stream::iter(event.map(|event| known.follow(event)).unwrap_or_default()).map(move |change| (change, listed))
    })
}

/// The keys that were reported, each with the number of the last list that had it.
#[derive(Default)]
struct Known {
    keys: HashMap<Key, u32>,
    list: u32,
}

impl Known {
    fn follow<K: Resource<DynamicType = ()>>(&mut self, event: Event<DeserializeGuard<K>>) -> Vec<Change<K>> {
        match event {
            Event::Init => {
                self.list += 1;
                Vec::new()
            }
            Event::InitDone => {
                let vanished = self.keys.extract_if(|_, list| *list != self.list);
                vanished.map(|(key, _)| Change::Gone(key)).chain([Change::Synced]).collect()
            }
            Event::InitApply(DeserializeGuard(Ok(object))) | Event::Apply(DeserializeGuard(Ok(object))) => {
                let key = Key::of(object.meta());
                self.keys.insert(key.clone(), self.list);
                vec![Change::Set(key, object)]
            }
            Event::InitApply(object) | Event::Apply(object) | Event::Delete(object) => {
                let key = Key::of(object.meta());
                if let Err(error) = &object.0 {
                    warn!(%error, "ignoring {} {key}, which cannot be read", K::kind(&()));
                }
                self.keys.remove(&key);
                vec![Change::Gone(key)]
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::{Value, json};

    use super::*;

    fn object(name: &str, data: Value) -> DeserializeGuard<ConfigMap> {
        serde_json::from_value(json!({"metadata": {"name": name}, "data": data})).unwrap()
    }

    #[test]
    fn an_object_deleted_during_a_break_is_reported_gone() {
        let mut known = Known::default();
        let [kept, lost] = ["kept", "lost"].map(|name| object(name, json!({})));
        for event in [Event::Apply(kept.clone()), Event::Apply(lost), Event::Init, Event::InitApply(kept)] {
            known.follow(event);
        }
        assert_eq!(known.follow::<ConfigMap>(Event::InitDone), [Change::Gone(Key::new("", "lost")), Change::Synced]);
    }

    #[test]
    fn an_unreadable_object_counts_as_gone() {
        let changes = Known::default().follow(Event::Apply(object("bad", json!(1))));
        assert_eq!(changes, [Change::Gone(Key::new("", "bad"))]);
    }
}
