//! Puts the binds of all processes in one order, so that two never hand out the same room.
//!
//! Before each binding a process writes the pod and its version into one Lease, on condition that the Lease is as it
//! last left it. If that holds, no one else has bound since, and its ledger is complete. If not, it takes over: it
//! voids the binding that the Lease names, in case that is still on its way, and waits for its watch to catch up.
//! No clock is involved, so a process may stop or stall anywhere, and the next one need not wait for it.

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client, api::PostParams};

use super::{claim::Guest, cluster};
use crate::watch::Key;

const LEASE: &str = "gpushare-bind";

/// The Lease as this process last saw it.
pub struct Turn(Lease);

impl Turn {
    /// After this no earlier binding can succeed any more, but the ledger may not yet show those that did.
    pub async fn take_over(client: &Client) -> kube::Result<Self> {
        let lease = Api::<Lease>::default_namespaced(client.clone()).get_opt(LEASE).await?.unwrap_or_default();
        let holder = lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref());
        if let Some((key, version)) = holder.and_then(parse) {
            match cluster::touch(client, &key, Some(version)).await {
                Err(error) if !cluster::is_outdated(&error) => return Err(error),
                _ => {}
            }
        }
        Ok(Self(lease))
    }

    /// Fails with a conflict if another process has announced a binding since.
    pub async fn announce(self, client: &Client, guest: &Guest) -> kube::Result<Self> {
        let (api, mut lease) = (Api::<Lease>::default_namespaced(client.clone()), self.0);
        lease.metadata.name = Some(LEASE.into());
        lease.spec.get_or_insert_default().holder_identity = Some(holder(&guest.key, guest.version));
        Ok(Self(match lease.metadata.resource_version {
            Some(_) => api.replace(LEASE, &PostParams::default(), &lease).await?,
            None => api.create(&PostParams::default(), &lease).await?,
        }))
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
