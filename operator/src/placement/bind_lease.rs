//! Puts the binds of all placement processes in one order, so that two never hand out the same GPU memory.
//!
//! Before each Binding, a process writes the pod's name and resource version into one Lease, on condition that the
//! Lease is unchanged since its own last write. If that succeeds, no other process has bound a pod since, so its cache
//! is complete. If it fails, the process takes over: it changes an annotation of the pod that the Lease names, so that
//! the other process's Binding fails if it is still in flight, and then waits for its own watch to catch up.
//!
//! No clock is involved. A process may stop or stall at any point, and the next one need not wait for it.

use k8s_openapi::api::coordination::v1::Lease;

use super::{
    api_server::{self, BindApi},
    pod_info::PodInfo,
};
use crate::watch::Key;

const LEASE: &str = "gpushare-bind";

/// The Lease as this process last saw it.
pub struct BindLease(Lease);

impl BindLease {
    /// After this no earlier Binding can succeed any more, but the cache may not yet show those that did.
    pub async fn take_over(api: &impl BindApi) -> kube::Result<Self> {
        let lease = api.get_lease(LEASE).await?.unwrap_or_default();
        let holder = lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref());
        if let Some((key, version)) = holder.and_then(parse) {
            match api.touch(&key, Some(version)).await {
                Err(error) if !api_server::is_outdated(&error) => return Err(error),
                _ => {}
            }
        }
        Ok(Self(lease))
    }

    /// Records that `pod` is about to be bound. Fails with a conflict if another process has recorded one since.
    pub async fn announce(self, api: &impl BindApi, pod: &PodInfo) -> kube::Result<Self> {
        let mut lease = self.0;
        lease.metadata.name = Some(LEASE.into());
        lease.spec.get_or_insert_default().holder_identity = Some(holder(&pod.key, pod.version));
        api.put_lease(lease).await.map(Self)
    }
}

fn holder(pod: &Key, version: u64) -> String {
    format!("{pod}/{version}")
}

fn parse(holder: &str) -> Option<(Key, u64)> {
    let (namespace, rest) = holder.split_once('/')?;
    let (name, version) = rest.split_once('/')?;
    Some((Key::new(namespace, name), version.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_announced_binding_reads_back(namespace in "[a-z0-9-]{1,63}", name in "[a-z0-9.-]{1,253}", version: u64) {
            let key = Key::new(namespace, name);
            prop_assert_eq!(parse(&key.to_string()), None);
            prop_assert_eq!(parse(&holder(&key, version)), Some((key, version)));
        }
    }
}
