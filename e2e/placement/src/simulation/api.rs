//! The API server as the real bind code sees it. Each request stays in flight until the simulation delivers it, in any
//! order, and takes effect then even if the process that sent it has restarted.

use std::sync::{Arc, Mutex};

use fastrand::Rng;
use gpushare_api::GpuNode;
use gpushare_operator::{
    placement::{api_server::BindApi, pod_info::version},
    watch::Key,
};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Binding};
use kube::{ResourceExt, core::Status};
use tokio::sync::oneshot;

use super::store::{Store, node_of, uid_of};

type Request = Box<dyn FnOnce(&mut Store) + Send>;

/// A stalled request is this many times less likely to be delivered than another.
const STALL: u32 = 40;

#[derive(Clone, Default)]
pub struct SimulatedApi {
    in_flight: Arc<Mutex<Vec<Request>>>,
    /// The requests of processes that have since restarted.
    stalled: Arc<Mutex<Vec<Request>>>,
}

fn conflict() -> kube::Error {
    kube::Error::Api(Box::new(Status { code: 409, ..Status::default() }))
}

impl SimulatedApi {
    pub fn is_idle(&self) -> bool {
        self.in_flight.lock().unwrap().is_empty() && self.stalled.lock().unwrap().is_empty()
    }

    /// Holds back the requests that are in flight, so that they tend to arrive after the next process has begun to bind.
    pub fn stall(&self) {
        self.stalled.lock().unwrap().append(&mut self.in_flight.lock().unwrap());
    }

    /// One request reaches the API server, and its answer returns.
    pub fn deliver(&self, store: &mut Store, rng: &mut Rng) {
        let mut requests = if rng.u32(0..STALL) == 0 { &self.stalled } else { &self.in_flight }.lock().unwrap();
        if let Some(index) = rng.choice(0..requests.len()) {
            requests.swap_remove(index)(store);
        }
    }

    async fn request<T: Send + 'static>(&self, handle: impl FnOnce(&mut Store) -> T + Send + 'static) -> T {
        let (reply, answer) = oneshot::channel();
        self.in_flight.lock().unwrap().push(Box::new(|store| drop(reply.send(handle(store)))));
        answer.await.expect("every request is delivered")
    }
}

impl BindApi for SimulatedApi {
    async fn get_lease(&self, name: &str) -> kube::Result<Option<Lease>> {
        let name = name.to_owned();
        Ok(self.request(move |store| store.leases.get(&name).cloned()).await)
    }

    async fn put_lease(&self, lease: Lease) -> kube::Result<Lease> {
        self.request(|store| store.put_lease(lease)).await.ok_or_else(conflict)
    }

    async fn get_gpu_node(&self, name: &str) -> kube::Result<Option<GpuNode>> {
        let name = name.to_owned();
        Ok(self.request(move |store| store.gpu_nodes.get(&name).cloned()).await)
    }

    async fn touch(&self, pod: &Key, expected: Option<u64>) -> kube::Result<u64> {
        let name = pod.name.clone();
        let touch = move |store: &mut Store| {
            let touched = store.update(&name, |pod| expected.is_none_or(|expected| version(pod) == expected), |_| {});
            store.get(&name).filter(|_| touched).map(version)
        };
        self.request(touch).await.ok_or_else(conflict)
    }

    async fn create_binding(&self, binding: Binding) -> kube::Result<()> {
        let bind = move |store: &mut Store| {
            let conditions = &binding.metadata;
            store.update(
                &binding.name_any(),
                |pod| {
                    node_of(pod).is_empty()
                        && conditions.uid.as_ref().is_none_or(|uid| uid == uid_of(pod))
                        && (conditions.resource_version.is_none()
                            || conditions.resource_version == pod.metadata.resource_version)
                },
                |pod| {
                    pod.spec.get_or_insert_default().node_name = binding.target.name.clone();
                    pod.annotations_mut().extend(binding.annotations().clone());
                },
            )
        };
        self.request(bind).await.then_some(()).ok_or_else(conflict)
    }
}
