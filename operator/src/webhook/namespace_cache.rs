//! The shares and LimitRanges that admission reads, kept in memory so that admitting a pod costs no API call.

use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{
        Arc, RwLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use futures::StreamExt;
use gpushare_api::{GpuShare, GpuShareSpec, record::AdmittedShare};
use k8s_openapi::api::core::v1::{LimitRange, LimitRangeItem};
use kube::{Api, Client, runtime::watcher::Config};

use crate::{
    admission::{NamespaceObjects, Refusal},
    watch::{self, Change, Key},
};

/// Each of them is compared with the name that was not found.
const MAX_SHARE_NAMES: usize = 1000;

pub struct NamespaceCache {
    client: Client,
    shares: RwLock<BTreeMap<Key, GpuShareSpec>>,
    limits: RwLock<BTreeMap<Key, Vec<LimitRangeItem>>>,
    has_limits: AtomicBool,
}

impl NamespaceCache {
    pub fn new(client: &Client) -> Self {
        Self { client: client.clone(), shares: RwLock::default(), limits: RwLock::default(), has_limits: false.into() }
    }

    /// Only LimitRanges must be synced: a share that is not in the cache is read from the API server.
    pub fn is_synced(&self) -> bool {
        self.has_limits.load(Relaxed)
    }

    pub async fn follow(self: Arc<Self>) {
        let mut shares = pin!(watch::changes::<GpuShare>(&self.client, Config::default()));
        let mut ranges = pin!(watch::changes::<LimitRange>(&self.client, Config::default()));
        loop {
            tokio::select! {
                Some(change) = shares.next() => match change {
                    Change::Set(key, share) => drop(self.shares.write().unwrap().insert(key, share.spec)),
                    Change::Gone(key) => drop(self.shares.write().unwrap().remove(&key)),
                    Change::Synced => {}
                },
                Some(change) = ranges.next() => match change {
                    Change::Set(key, range) => {
                        self.limits.write().unwrap().insert(key, range.spec.unwrap_or_default().limits);
                    }
                    Change::Gone(key) => drop(self.limits.write().unwrap().remove(&key)),
                    Change::Synced => self.has_limits.store(true, Relaxed),
                },
            }
        }
    }

    pub async fn objects(&self, namespace: &str, name: Option<&str>) -> Result<NamespaceObjects, Refusal> {
        let share = match name {
            Some(name) => self.share(namespace, name).await?.map(|spec| AdmittedShare { name: name.into(), spec }),
            None => None,
        };
        let share_names = if name.is_some() && share.is_none() { self.share_names(namespace) } else { Vec::new() };
        let limits = within(&self.limits.read().unwrap(), namespace).flat_map(|(_, items)| items.clone()).collect();
        Ok(NamespaceObjects { share, share_names, limits })
    }

    fn share_names(&self, namespace: &str) -> Vec<String> {
        within(&self.shares.read().unwrap(), namespace).take(MAX_SHARE_NAMES).map(|(key, _)| key.name.clone()).collect()
    }

    async fn share(&self, namespace: &str, name: &str) -> Result<Option<GpuShareSpec>, Refusal> {
        let known = self.shares.read().unwrap().get(&Key::new(namespace, name)).cloned();
        if known.is_some() || !is_object_name(namespace) || !is_object_name(name) {
            return Ok(known);
        }
        // One `kubectl apply` creates a share and its pod faster than a watch reports the share.
        match Api::<GpuShare>::namespaced(self.client.clone(), namespace).get_opt(name).await {
            Ok(share) => Ok(share.map(|share| share.spec)),
            Err(error) => Err(Refusal::ShareUnreadable { share: name.into(), cause: error.to_string() }),
        }
    }
}

fn within<'a, T>(objects: &'a BTreeMap<Key, T>, namespace: &'a str) -> impl Iterator<Item = (&'a Key, &'a T)> {
    objects.range(Key::new(namespace, "")..).take_while(move |(key, _)| key.namespace == namespace)
}

/// Whether the text is safe to put into a URL's path as one name.
fn is_object_name(text: &str) -> bool {
    text.len() <= 63
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
}
