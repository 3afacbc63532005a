//! Connects to the API server as kubectl would, and lists objects. If the user may not list a kind, the caller is told
//! so and can carry on without it.

use std::{fmt::Debug, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use k8s_openapi::{NamespaceResourceScope, jiff::SignedDuration};
use kube::{
    Api, Client, Config, Resource,
    api::{ListParams, Patch, PatchParams},
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
    core::Status,
};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

const PAGE: u32 = 500;
const BAD_PROXY: &str = "cannot use the proxy: HTTPS_PROXY, or the kubeconfig's proxy-url, must be a URL that starts with http://, https:// \
     or socks5://";

#[derive(clap::Args)]
#[command(next_help_heading = "As for kubectl")]
pub struct Connection {
    /// The namespace to look at [default: the context's]
    #[arg(long, short, global = true, value_parser = name)]
    namespace: Option<String>,
    /// Look at every namespace
    #[arg(long, short = 'A', global = true)]
    all_namespaces: bool,
    /// The kubeconfig file [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig's cluster to use
    #[arg(long, global = true)]
    cluster: Option<String>,
    /// The kubeconfig's user to use
    #[arg(long, global = true)]
    user: Option<String>,
    /// The API server's address
    #[arg(long, short, global = true, value_name = "URL")]
    server: Option<String>,
    /// A bearer token
    #[arg(long, global = true)]
    token: Option<String>,
    /// Act as this user
    #[arg(long = "as", global = true, value_name = "USER")]
    as_user: Option<String>,
    /// Act as a member of this group; may be repeated
    #[arg(long, global = true, value_name = "GROUP")]
    as_group: Vec<String>,
    /// Do not check the API server's certificate
    #[arg(long, global = true)]
    insecure_skip_tls_verify: bool,
    /// How long to wait for one answer; 0 waits for ever
    #[arg(long, global = true, value_name = "TIME", default_value = "30s", value_parser = duration)]
    request_timeout: Duration,
    #[arg(skip = true)]
    retries: bool,
}

/// An object's name. It goes into a URL or a selector, where other characters would mean something.
pub fn name(text: &str) -> Result<String, &'static str> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_name = text.len() <= 253 && text.starts_with(plain) && text.chars().all(|c| plain(c) || "-.".contains(c));
    is_name.then(|| text.into()).ok_or("a name has only lower-case letters, digits, '-' and '.'")
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let with_unit = || text.parse::<SignedDuration>().ok()?.try_into().ok();
    let seconds = text.parse::<u32>().map(|seconds| Duration::from_secs(seconds.into()));
    seconds.ok().or_else(with_unit).ok_or("write a time such as 5s or 1m")
}

impl Connection {
    /// For a command that evicts pods. The client would take a disruption budget's refusal for throttling, and retry.
    pub fn without_retries(self) -> Self {
        Self { retries: false, ..self }
    }

    pub fn names_a_namespace(&self) -> bool {
        self.namespace.is_some() && !self.all_namespaces
    }

    pub fn kubeconfig(&self) -> Result<Kubeconfig> {
        let read = self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        read.context("cannot read the kubeconfig: set KUBECONFIG or pass --kubeconfig")
    }

    async fn config(self) -> Result<Config> {
        let choice =
            KubeConfigOptions { context: self.context.clone(), cluster: self.cluster.clone(), user: self.user.clone() };
        let mut config = match self.kubeconfig() {
            Ok(mut file) => {
                // NO_PROXY is matched against the kubeconfig's server.
                for cluster in file.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
                    cluster.server = self.server.clone().or(cluster.server.take());
                }
                Config::from_custom_kubeconfig(file, &choice).await.map_err(|error| {
                    let cure = match error {
                        KubeconfigError::ParseProxyUrl(_) => BAD_PROXY,
                        KubeconfigError::ParseNoProxy(_) => {
                            "NO_PROXY must be hosts or CIDRs with one comma between two"
                        }
                        KubeconfigError::ParseClusterUrl(_) if self.server.is_some() => "--server needs a URL",
                        _ => "cannot use the kubeconfig: `kubectl config get-contexts` shows what it has",
                    };
                    anyhow!(error).context(cure)
                })?
            }
            Err(error) if self.kubeconfig.is_some() || self.context.is_some() => return Err(error),
            Err(error) => Config::incluster().map_err(|_| error)?,
        };
        if let Some(server) = self.server {
            config.cluster_url = server.parse().context("--server needs a URL")?;
        }
        config.default_namespace = self.namespace.unwrap_or(config.default_namespace);
        config.default_retry &= self.retries;
        config.accept_invalid_certs |= self.insecure_skip_tls_verify;
        let user = &mut config.auth_info;
        user.token = self.token.map(Into::into).or(user.token.take());
        if self.as_user.is_some() || !self.as_group.is_empty() {
            (user.impersonate, user.impersonate_groups) = (self.as_user, Some(self.as_group));
        }
        Ok(config)
    }
}

/// Why a kind of object cannot be listed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ListError {
    Forbidden,
    NoSuchKind,
}

pub type Listed<K> = Result<Vec<K>, ListError>;

pub struct Cluster {
    client: Client,
    /// The API server's URL and the proxy's address, for messages.
    server: String,
    request_timeout: Duration,
    pub all_namespaces: bool,
}

impl Cluster {
    pub async fn connect(connection: Connection) -> Result<Self> {
        let request_timeout = Some(connection.request_timeout).filter(|time| !time.is_zero()).unwrap_or(Duration::MAX);
        let all_namespaces = connection.all_namespaces;
        let config = connection.config().await?;
        let mut server = config.cluster_url.to_string();
        // A proxy's URL may hold a password, so no message shows all of it.
        if let Some(proxy) = config.proxy_url.as_ref().and_then(|url| url.authority()?.as_str().rsplit('@').next()) {
            server += &format!(" (through the proxy {proxy}, as NO_PROXY does not list it)");
        }
        let client = Client::try_from(config).map_err(|error| match error {
            kube::Error::ProxyProtocolUnsupported { .. } => anyhow!(BAD_PROXY),
            error => anyhow!(error).context(format!("cannot connect to {server}")),
        })?;
        Ok(Self { client, server, request_timeout, all_namespaces })
    }

    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub fn all_objects<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    pub fn in_namespace<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(
        &self,
        namespace: &str,
    ) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// The namespace, or all of them with `-A`.
    pub fn in_scope<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        if self.all_namespaces { self.all_objects() } else { self.in_namespace(self.namespace()) }
    }

    /// The API server's answer or its refusal. The outer error means that it cannot be asked at all.
    pub async fn ask<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<Result<T, Status>> {
        let Self { server, request_timeout, .. } = self;
        match timeout(*request_timeout, request).await {
            Ok(Ok(answer)) => Ok(Ok(answer)),
            Ok(Err(kube::Error::Api(status))) if status.code == 401 => {
                Err(anyhow!("{server} does not accept your credentials: log in again"))
            }
            Ok(Err(kube::Error::Api(status))) => Ok(Err(*status)),
            Ok(Err(kube::Error::SerdeError(error))) => {
                Err(error).context("cannot read the cluster's answer: use the kubectl-gpushare of the chart's version")
            }
            Ok(Err(error)) => Err(anyhow!("cannot reach {server}: {}", anyhow!(error).root_cause())),
            Err(_) => {
                Err(anyhow!("{server} did not answer in {request_timeout:?}: check it, or raise --request-timeout"))
            }
        }
    }

    /// Sends a JSON patch for an object that has no namespace.
    pub async fn json_patch<K: Resource<DynamicType = ()> + DeserializeOwned>(
        &self,
        name: &str,
        params: &PatchParams,
        operations: &serde_json::Value,
    ) -> Result<Result<K, Status>> {
        let objects = kube::core::Request::new(K::url_path(&(), None));
        let mut request = objects.patch(name, params, &Patch::Merge(operations))?;
        request.headers_mut().insert("content-type", "application/json-patch+json".parse()?);
        self.ask(self.client.request(request)).await
    }

    /// What a pod serves as JSON at `path`, through the API server's proxy.
    pub async fn get_from_pod<T: DeserializeOwned>(
        &self,
        namespace: &str,
        pod: &str,
        port: u16,
        path: &str,
    ) -> Result<T> {
        let (namespace, pod) = (name(namespace).map_err(|why| anyhow!(why))?, name(pod).map_err(|why| anyhow!(why))?);
        let pods = kube::core::Request::new(format!("/api/v1/namespaces/{namespace}/pods"));
        let request = pods.get_subresource(&format!("proxy{path}"), &format!("{pod}:{port}"))?;
        Ok(self.client.request(request).await?)
    }

    pub async fn list<K>(&self, api: Api<K>, which: ListParams) -> Result<Listed<K>>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        self.list_where(api, which, |_| true).await
    }

    /// Lists page by page, so that only the objects that are kept take memory.
    pub async fn list_where<K>(&self, api: Api<K>, which: ListParams, keep: impl Fn(&K) -> bool) -> Result<Listed<K>>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let (mut kept, mut which) = (Vec::new(), which.limit(PAGE));
        loop {
            let page = match self.ask(api.list(&which)).await? {
                Ok(page) => page,
                Err(status) if status.code == 403 => return Ok(Err(ListError::Forbidden)),
                Err(status) if status.code == 404 => return Ok(Err(ListError::NoSuchKind)),
                Err(status) => return Err(anyhow!("cannot list {}: {}", K::plural(&()), status.message)),
            };
            kept.extend(page.items.into_iter().filter(&keep));
            which.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if which.continue_token.is_none() {
                return Ok(Ok(kept));
            }
        }
    }
}

pub fn all() -> ListParams {
    ListParams::default()
}

/// The object of that name, or all if there is no name.
pub fn named(name: Option<&str>) -> ListParams {
    name.map_or_else(all, |name| all().fields(&format!("metadata.name={name}")))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_name_cannot_reach_into_a_url_or_a_selector() {
        assert_eq!(name("web-0.a").unwrap(), "web-0.a");
        for text in ["", "..", "a/b", "a,b=c", "a?watch", "Web", "a b", "a\x1b"] {
            assert!(name(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn times_are_written_as_for_kubectl() {
        let millis = ["5", "5s", "1m", "1m30s", "500ms", "0"].map(|text| duration(text).unwrap().as_millis());
        assert_eq!(millis, [5000, 5000, 60_000, 90_000, 500, 0]);
        assert!(duration("-1s").is_err() && duration("soon").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_time_is_the_same_in_every_spelling(minutes in 0u64..999, seconds in 0u64..60) {
            let total = 60 * minutes + seconds;
            for text in [format!("{total}"), format!("{total}s"), format!("{minutes}m{seconds}s")] {
                prop_assert_eq!(duration(&text), Ok(Duration::from_secs(total)));
            }
            let negative = format!("-{}s", total + 1);
            prop_assert!(duration(&negative).is_err());
        }

        #[test]
        fn a_name_never_holds_what_a_url_or_selector_would_read(good in "[a-z0-9][a-z0-9.-]{0,9}", bad in "[^a-z0-9.-]") {
            prop_assert_eq!(name(&good), Ok(good.clone()));
            prop_assert!(name(&(good + &bad)).is_err());
        }
    }
}
