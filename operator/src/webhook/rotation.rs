//! Renews this replica's serving certificate, and keeps its CA in the webhook configurations.
//!
//! Replicas share no key and need no leader, since each one writes only its own part of the `caBundle`. The next
//! certificate's CA is published half way through the current one's lifetime. It is served a sixth of a lifetime later,
//! when every API server has long since loaded it.

use std::{pin::pin, sync::Arc, time::Duration};

use anyhow::Context;
use futures::{StreamExt, stream};
use k8s_openapi::{
    ByteString,
    api::{
        admissionregistration::v1::{
            MutatingWebhookConfiguration, ValidatingWebhookConfiguration, WebhookClientConfig,
        },
        core::v1::Pod,
    },
    jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, Patch},
    runtime::watcher::Config,
};
use prometheus_client::{
    metrics::gauge::Gauge,
    registry::{Registry, Unit},
};
use rustls::ServerConfig;
use serde::Deserialize;
use serde_json::json;
use tokio::{
    sync::watch::Sender,
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

use super::{ca_bundle::CaBundle, certificate::Certificate};
use crate::{OPERATOR, watch, write};

/// How long the API servers get to load a starting replica's CA before the replica turns ready.
const FIRST_PROPAGATION_DELAY: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(10);

pub struct CertificateRotation {
    client: Client,
    pod: String,
    lifetime: Duration,
    expiry: Gauge,
}

impl CertificateRotation {
    pub fn new(client: &Client, pod: &str, lifetime: Duration, registry: &mut Registry) -> Self {
        let expiry = Gauge::default();
        let help = "When the certificate that this replica serves expires";
        registry.register_with_unit("webhook_certificate_expiry_timestamp", help, Unit::Seconds, expiry.clone());
        Self { client: client.clone(), pod: pod.into(), lifetime, expiry }
    }

    /// Hands each certificate to `serving` once the API servers trust it.
    pub async fn run(self, serving: Sender<Option<Arc<ServerConfig>>>) -> anyhow::Result<()> {
        let ours = || Config::default().fields(&format!("metadata.name={OPERATOR}"));
        let mut edits = pin!(stream::select(
            watch::changes::<MutatingWebhookConfiguration>(&self.client, ours()).map(drop),
            watch::changes::<ValidatingWebhookConfiguration>(&self.client, ours()).map(drop),
        ));
        let host = format!("{OPERATOR}.{}.svc", self.client.default_namespace());
        let (mut current, mut next) = (None::<Certificate>, None);
        // When the bundle first held all of our CAs, and whether it must be checked again.
        let (mut published, mut is_stale) = (None, true);
        loop {
            let now = Timestamp::now();
            if next.is_none() && current.as_ref().is_none_or(|current| now + self.lifetime / 2 >= current.expires) {
                next = Some(Certificate::issue(&host, now, self.lifetime).context("issue a certificate")?);
                (published, is_stale) = (None, true);
            }
            if is_stale {
                let pem: String = current.iter().chain(&next).map(|own| own.ca_pem.as_str()).collect();
                match timeout(PUBLISH_TIMEOUT, self.publish(&pem)).await.unwrap_or_else(|late| Err(late.into())) {
                    Ok(()) => (published, is_stale) = (published.or(Some(Instant::now())), false),
                    Err(error) => warn!("cannot publish the webhook's CA; trying again: {error:#}"),
                }
            }
            let has_valid_certificate =
                current.as_ref().is_some_and(|current| now + POLL_INTERVAL * 2 < current.expires);
            let propagation_delay = if has_valid_certificate { self.lifetime / 6 } else { FIRST_PROPAGATION_DELAY };
            if let Some(trusted) = next.take_if(|_| published.is_some_and(|since| since.elapsed() >= propagation_delay))
            {
                info!("serving a certificate that expires at {:.0}", trusted.expires);
                self.expiry.set(trusted.expires.as_second());
                serving.send_replace(Some(trusted.tls.clone()));
                current = Some(trusted);
            }
            tokio::select! {
                _ = edits.next() => is_stale = true,
                () = sleep(POLL_INTERVAL) => {}
            }
        }
    }

    async fn publish(&self, pem: &str) -> anyhow::Result<()> {
        let mutating = ApiResource::erase::<MutatingWebhookConfiguration>(&());
        for kind in [mutating, ApiResource::erase::<ValidatingWebhookConfiguration>(&())] {
            let api = Api::all_with(self.client.clone(), &kind);
            while !self.publish_in(&api, pem).await.with_context(|| format!("update the {} {OPERATOR}", kind.kind))? {}
        }
        Ok(())
    }

    /// Returns false if another writer changed the configuration first.
    async fn publish_in(&self, api: &Api<DynamicObject>, pem: &str) -> anyhow::Result<bool> {
        let configuration = api.get(OPERATOR).await?;
        let mut texts = Vec::new();
        for webhook in configuration.data["webhooks"].as_array().into_iter().flatten() {
            let bytes = WebhookClientConfig::deserialize(&webhook["clientConfig"])?.ca_bundle.unwrap_or_default().0;
            texts.push(String::from_utf8_lossy(&bytes).into_owned());
        }
        let mut bundle = CaBundle::read(texts.iter().map(String::as_str));
        bundle.0.insert(self.pod.clone(), pem.into());
        if texts.iter().all(|text| *text == bundle.to_string()) {
            return Ok(true);
        }
        let pods = Api::<Pod>::default_namespaced(self.client.clone());
        for pod in bundle.0.clone().into_keys().filter(|pod| *pod != self.pod) {
            if pods.get_metadata_opt(&pod).await?.is_none() {
                bundle.0.remove(&pod);
            }
        }

        let bytes = ByteString(bundle.to_string().into_bytes());
        let version =
            json!({"op": "add", "path": "/metadata/resourceVersion", "value": configuration.resource_version()});
        let paths = (0..texts.len()).map(|index| format!("/webhooks/{index}/clientConfig/caBundle"));
        let operations = paths.map(|path| json!({"op": "add", "path": path, "value": bytes})).chain([version]);
        let patch = Patch::<()>::Json(serde_json::from_value(operations.collect())?);
        match api.patch(OPERATOR, &write::as_operator(), &patch).await {
            Err(kube::Error::Api(status)) if status.is_conflict() => Ok(false),
            outcome => Ok(outcome.map(|_| true)?),
        }
    }
}
