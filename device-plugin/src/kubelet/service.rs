//! Serves the device plugin API for one resource. Gathers what each call needs, and has `allocation` decide the answer.

use std::{future::ready, path::PathBuf, sync::Arc, time::Duration};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use gpushare_api::node::Mode;
use gpushare_node::{
    pipe_dirs::{GpuPipeDirs, PipeDirs},
    state_dir::SHARED_DAEMON,
};
use k8s_openapi::api::core::v1::Pod;
use tokio::time::timeout;
use tonic::{Request, Response, Status};
use tracing::{info, warn};

use crate::{
    access,
    allocation::{
        candidates::{self, DeviceRequest},
        choose, device_ids,
        device_list::{self, Resource},
        response::{self, NodeSetup},
    },
    pod_resources,
    proto::device_plugin::{device_plugin_server::DevicePlugin, *},
    state::{ContainerAllocation, Plugin},
    watch::{allocations, pods},
};

pub const OPTIONS: DevicePluginOptions =
    DevicePluginOptions { pre_start_required: true, get_preferred_allocation_available: true };
/// The kubelet waits 30 seconds for `PreStartContainer`, and then tries again.
const PRE_START_TIMEOUT: Duration = Duration::from_secs(25);
/// How long it waits before that to learn which pod it is for, on a GPU that not every pod may use.
const HOLDER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Service {
    pub plugin: Arc<Plugin>,
    pub resource: Resource,
    pub spawn_safe: PathBuf,
}

/// Counts as an open `ListAndWatch` stream until it is dropped.
struct OpenStream(Service);

impl OpenStream {
    fn new(service: Service) -> Self {
        service.plugin.state.send_modify(|state| state.open_streams[service.resource as usize] += 1);
        Self(service)
    }

    fn devices(&self) -> Vec<Device> {
        let Service { plugin, resource, .. } = &self.0;
        let state = plugin.state.borrow();
        let device = |(id, healthy): (String, bool)| {
            let numa_node = device_list::numa_node(&state, *resource, &id).filter(|_| plugin.config.report_numa);
            let topology = numa_node.map(|node| TopologyInfo { nodes: vec![NumaNode { id: node.into() }] });
            Device { id, health: if healthy { "Healthy" } else { "Unhealthy" }.into(), topology }
        };
        device_list::devices(&state, *resource).into_iter().map(device).collect()
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.plugin.state.send_modify(|state| state.open_streams[self.0.resource as usize] -= 1);
    }
}

impl Service {
    pub fn name(&self) -> &str {
        self.resource.name(&self.plugin.config)
    }

    /// The node's pods and allocations at this moment or, if they cannot be had, as last seen: an error here would fail
    /// the pod permanently.
    async fn pods_and_allocations(&self, size: u32) -> (Vec<Pod>, Vec<ContainerAllocation>) {
        let plugin = &self.plugin;
        let record = pod_resources::read(&plugin.config).await.inspect_err(|error| warn!("{error:#}")).ok();
        let pods = pods::at_admission(plugin, record.as_ref().unwrap_or(&Default::default()), self.name(), size).await;
        let mut known = plugin.state.borrow().allocations().to_vec();
        if let Some(record) = record {
            known.retain(|allocation| allocation.settings_unknown);
            known.extend(allocations::join(&record, pods.iter(), &plugin.config.whole_resource));
        }
        (pods, known)
    }

    async fn preferred_devices(&self, request: ContainerPreferredAllocationRequest) -> Result<Vec<String>, Status> {
        let size = u32::try_from(request.allocation_size)
            .map_err(|_| Status::invalid_argument("a negative number of devices"))?;
        // The devices of a finished init container are reused, and must be part of the answer.
        let mut ids = request.must_include_device_i_ds.clone();
        let missing = (size as usize).saturating_sub(ids.len());
        let mut others: Vec<_> = request
            .available_device_i_ds
            .iter()
            .filter(|id| !request.must_include_device_i_ds.contains(id))
            .cloned()
            .collect();
        if let Some(mode) = self.resource.mode() {
            let (pods, allocations) = self.pods_and_allocations(size).await;
            let asked = DeviceRequest {
                resource: self.name(),
                mode,
                amount: size,
                available_ids: &request.available_device_i_ds,
            };
            let mut candidates = candidates::of(&asked, &self.plugin.state.borrow(), &pods, &allocations);
            if let Some(reused) = ids.first().filter(|_| mode == Mode::Shared) {
                candidates.retain(|uuid, _| uuid == device_ids::gpu_of(reused));
            }
            let chosen = match self.resource {
                Resource::Memory => choose::shared(&candidates, &pods, size).map(|gpu| vec![gpu]),
                _ => choose::whole(&candidates, &pods, self.name(), size),
            };
            let chosen = chosen.ok_or_else(|| self.no_room(size))?;
            others.retain(|id| chosen.contains(&device_ids::gpu_of(id)));
        }
        ids.extend(others.into_iter().take(missing));
        Ok(ids)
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

    /// Refuses the start of a pod that is blocked on one of these devices' GPUs, and otherwise notes that it has started.
    async fn check_access(&self, mode: Mode, ids: &[String]) -> Result<(), String> {
        let mut changes = self.plugin.state.subscribe();
        let is_known = changes.wait_for(|state| access::can_decide(state, mode, ids));
        let unknown = |_| "the GPU is cordoned or reserved, and the kubelet has not said yet which pod has it";
        drop(timeout(HOLDER_TIMEOUT, is_known).await.map_err(unknown)?);
        let mut outcome = Ok(());
        self.plugin.state.send_if_modified(|state| {
            outcome = access::admit(state, mode, ids).map(|uids| state.started_pods.extend(uids));
            false
        });
        outcome
    }

    fn allocate_container(&self, ids: &[String]) -> Result<ContainerAllocateResponse, Status> {
        if self.resource == Resource::Sidecar {
            return Ok(response::sidecar(&self.plugin.config));
        }
        let state = self.plugin.state.borrow();
        let no_plan = || Status::failed_precondition(state.injection_problem.clone().unwrap_or_default());
        let injection = state.injection.as_ref().ok_or_else(no_plan)?;
        let setup = NodeSetup { config: &self.plugin.config, injection, spawn_safe: &self.spawn_safe };
        let counts = device_ids::count_by_gpu(ids);
        let info =
            |uuid: &&str| state.gpu(uuid).map(|gpu| &gpu.info).ok_or_else(|| Status::not_found(format!("no {uuid}")));
        let gpus = counts.keys().map(info).collect::<Result<Vec<_>, _>>()?;
        let response = match (self.resource, &gpus[..]) {
            (Resource::Memory, [info]) => {
                let (dirs, number) =
                    (GpuPipeDirs(setup.config.state_dir.clone(), info.uuid.clone()), device_ids::pipe_dir(ids));
                let made = dirs.point(number, SHARED_DAEMON);
                made.map_err(|error| Status::internal(format!("making the container's MPS pipe directory: {error}")))?;
                response::share(&setup, info, ids.len() as u32, number)
            }
            (Resource::Memory, _) => return Err(self.no_room(ids.len() as u32)),
            _ => injection.response(&gpus),
        };
        info!(resource = self.name(), units = ?counts, "allocating");
        Ok(response)
    }
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Result<Response<DevicePluginOptions>, Status> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(&self, _: Request<Empty>) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let open_stream = OpenStream::new(self.clone());
        let mut sent = None;
        let changes = stream::unfold(self.plugin.state.subscribe(), async |mut state| {
            state.changed().await.ok().map(|()| ((), state))
        });
        // Each list makes the kubelet write its checkpoint, so only changes are sent.
        let lists = stream::once(ready(())).chain(changes).filter_map(move |()| {
            let devices = open_stream.devices();
            let changed = sent.replace(devices.clone()).as_ref() != Some(&devices);
            ready(changed.then(|| Ok(ListAndWatchResponse { devices })))
        });
        Ok(Response::new(lists.boxed()))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> Result<Response<PreferredAllocationResponse>, Status> {
        let mut container_responses = Vec::new();
        for container in request.into_inner().container_requests {
            let device_i_ds = self.preferred_devices(container).await?;
            container_responses.push(ContainerPreferredAllocationResponse { device_i_ds });
        }
        Ok(Response::new(PreferredAllocationResponse { container_responses }))
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> Result<Response<AllocateResponse>, Status> {
        let containers = request.get_ref().container_requests.iter();
        let responses = containers.map(|container| self.allocate_container(&container.devices_ids));
        Ok(Response::new(AllocateResponse { container_responses: responses.collect::<Result<_, _>>()? }))
    }

    async fn pre_start_container(
        &self,
        request: Request<PreStartContainerRequest>,
    ) -> Result<Response<PreStartContainerResponse>, Status> {
        self.plugin.allocations_stale.notify_one();
        if let Some(mode) = self.resource.mode() {
            let ids = &request.get_ref().devices_ids;
            self.check_access(mode, ids).await.map_err(Status::failed_precondition)?;
            for gpu in device_ids::count_by_gpu(ids).into_keys() {
                let gate = self.plugin.start_gates.lock().await.get(gpu).cloned();
                let gate = gate.ok_or_else(|| Status::unavailable(format!("{gpu} is not on this node")))?;
                let waited = gate.wait(mode, PRE_START_TIMEOUT).await;
                waited.map_err(|why| Status::unavailable(format!("waiting for {gpu}: {why}")))?;
            }
        }
        Ok(Response::new(PreStartContainerResponse {}))
    }
}
