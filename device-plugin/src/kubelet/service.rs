//! Answers the kubelet's calls about one resource.

use std::{future::ready, path::PathBuf, sync::Arc};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use gpushare_api::node::Health;
use k8s_openapi::api::core::v1::Pod;
use tonic::{Request, Response, Status};
use tracing::{info, warn};

use super::{
    api::{device_plugin_server::DevicePlugin, *},
    records,
};
use crate::{
    allocation::{
        choose::{self, Cards},
        grant::{self, Site},
        ids,
        offer::{self, Resource},
    },
    driver::Driver,
    holdings,
    monitor::Gates,
    state::{Holding, Plugin},
};

pub const OPTIONS: Options = Options { wants_pre_start: true, has_preference: true };

#[derive(Clone)]
pub struct Service {
    pub plugin: Arc<Plugin>,
    pub resource: Resource,
    pub driver: Driver,
    pub spawn_safe: PathBuf,
    pub gates: Gates,
}

/// Counts a device list as being read for as long as it lives.
struct Reader(Service);

impl Reader {
    fn new(service: Service) -> Self {
        service.plugin.state.send_modify(|state| state.streams[service.resource as usize] += 1);
        Self(service)
    }

    fn devices(&self) -> Vec<(String, bool)> {
        offer::devices(&self.0.plugin.state.borrow(), self.0.resource)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.0.plugin.state.send_modify(|state| state.streams[self.0.resource as usize] -= 1);
    }
}

impl Service {
    pub fn name(&self) -> &str {
        self.resource.name(&self.plugin.config)
    }

    /// The node's pods and holdings at this moment or, if they cannot be had, as last seen: an error here would fail
    /// the pod for good.
    async fn tenancy(&self) -> (Vec<Pod>, Vec<Holding>) {
        let plugin = &self.plugin;
        let (pods, entries) =
            tokio::join!(holdings::live_pods(plugin), records::list(&plugin.config.pod_resources_socket));
        let pods = pods.unwrap_or_else(|error| {
            warn!("{error:#}");
            plugin.pods.state().iter().map(|pod| Pod::clone(pod)).collect()
        });
        let holdings = match entries {
            Ok(entries) => holdings::join(&entries, pods.iter(), &plugin.config.whole_resource),
            Err(error) => {
                warn!("{error:#}");
                plugin.state.borrow().holdings().to_vec()
            }
        };
        (pods, holdings)
    }

    async fn prefer(&self, choice: Choice) -> Result<Selection, Status> {
        let size = u32::try_from(choice.size).map_err(|_| Status::invalid_argument("a negative number of devices"))?;
        // The devices of a finished init container are handed on, and must be part of the answer.
        let mut ids = choice.required.clone();
        let missing = (size as usize).saturating_sub(ids.len());
        let mut others: Vec<_> = choice.available.iter().filter(|id| !choice.required.contains(id)).cloned().collect();
        if let Some(mode) = self.resource.mode() {
            let (pods, holdings) = self.tenancy().await;
            let state = self.plugin.state.borrow();
            let card = |(gpu, available): (&str, u32)| {
                let held_otherwise = holdings.iter().any(|holding| holding.gpu == gpu && holding.mode() != mode);
                let healthy = state.gpu(gpu).is_some_and(|gpu| gpu.health == Health::Healthy);
                (gpu.to_owned(), choose::Card { available, held_otherwise, healthy })
            };
            let cards: Cards = ids::count_by_gpu(&choice.available).into_iter().map(card).collect();
            let chosen = match self.resource {
                Resource::Memory => choose::shared(&cards, &pods, size).map(|gpu| vec![gpu]),
                _ => choose::whole(&cards, &pods, self.name(), size),
            };
            let chosen = chosen.ok_or_else(|| self.no_room(size))?;
            others.retain(|id| chosen.contains(&ids::gpu_of(id)));
        }
        ids.extend(others.into_iter().take(missing));
        Ok(Selection { ids })
    }

    fn no_room(&self, size: u32) -> Status {
        let lack = match self.resource {
            Resource::Memory => format!("no single GPU of this node has {size} GiB free"),
            _ => format!("this node has fewer than {size} GPUs that are free of shares"),
        };
        Status::resource_exhausted(format!(
            "{lack}; a scheduler that sees only the node's sum chose it: let gpushare's scheduler place the pod"
        ))
    }

    fn grant(&self, ids: &[String]) -> Result<Grant, Status> {
        if self.resource == Resource::Sidecar {
            return Ok(grant::sidecar(&self.plugin.config));
        }
        let site = Site {
            config: &self.plugin.config,
            driver_root: &self.driver.root,
            driver_has_own_folder: self.driver.has_own_folder,
            device_dir: &self.driver.device_dir,
            device_nodes: &self.driver.device_nodes()?,
            spawn_safe: &self.spawn_safe,
        };
        let state = self.plugin.state.borrow();
        let counts = ids::count_by_gpu(ids);
        let card =
            |uuid: &&str| state.gpu(uuid).map(|gpu| &gpu.card).ok_or_else(|| Status::not_found(format!("no {uuid}")));
        let cards = counts.keys().map(card).collect::<Result<Vec<_>, _>>()?;
        let grant = match (self.resource, &cards[..]) {
            (Resource::Memory, [card]) => grant::share(&site, card, ids.len() as u32),
            (Resource::Memory, _) => return Err(self.no_room(ids.len() as u32)),
            _ => grant::whole(&site, &cards),
        };
        info!(resource = self.name(), units = ?counts, "allocating");
        grant.map_err(|error| Status::failed_precondition(error.to_string()))
    }
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = BoxStream<'static, Result<DeviceList, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Nothing>) -> Result<Response<Options>, Status> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(&self, _: Request<Nothing>) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let reader = Reader::new(self.clone());
        let mut sent = None;
        let changes = stream::unfold(self.plugin.state.subscribe(), async |mut state| {
            state.changed().await.ok().map(|()| ((), state))
        });
        // Each list makes the kubelet write its checkpoint, so only changes are sent.
        let lists = stream::once(ready(())).chain(changes).filter_map(move |()| {
            let devices = reader.devices();
            let changed = sent.replace(devices.clone()).as_ref() != Some(&devices);
            let device = |(id, healthy)| Device { id, health: if healthy { "Healthy" } else { "Unhealthy" }.into() };
            ready(changed.then(|| Ok(DeviceList { devices: devices.into_iter().map(device).collect() })))
        });
        Ok(Response::new(lists.boxed()))
    }

    async fn get_preferred_allocation(&self, request: Request<Choices>) -> Result<Response<Selections>, Status> {
        let mut containers = Vec::new();
        for choice in request.into_inner().containers {
            containers.push(self.prefer(choice).await?);
        }
        Ok(Response::new(Selections { containers }))
    }

    async fn allocate(&self, request: Request<Selections>) -> Result<Response<Grants>, Status> {
        let grants = request.get_ref().containers.iter().map(|selection| self.grant(&selection.ids));
        Ok(Response::new(Grants { containers: grants.collect::<Result<_, _>>()? }))
    }

    async fn pre_start_container(&self, request: Request<Selection>) -> Result<Response<Nothing>, Status> {
        self.plugin.holdings_stale.notify_one();
        if let Some(mode) = self.resource.mode() {
            for gpu in ids::count_by_gpu(&request.get_ref().ids).into_keys() {
                self.gates.pass(gpu, mode).await.map_err(Status::unavailable)?;
            }
        }
        Ok(Response::new(Nothing {}))
    }
}
