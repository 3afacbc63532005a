//! Which of a pod's containers get the GPU, and whether they may.

use std::collections::HashSet;

use gpushare_api::{names::MEMORY_RESOURCE, pod, record::AdmittedShare};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::ResourceExt;

use super::{Refusal, Settings, patch::Edits};
use crate::quantity;

const DEFAULT_CONTAINER_ANNOTATION: &str = "kubectl.kubernetes.io/default-container";
/// Service meshes put these first so that they start first.
const MESH_PROXIES: [&str; 5] = ["istio-proxy", "linkerd-proxy", "kuma-sidecar", "consul-dataplane", "envoy-sidecar"];

/// One of the pod's containers.
pub struct Member<'a> {
    pub container: &'a Container,
    pub is_init: bool,
    pub shares_a_gpu: bool,
    index: String,
}

impl Member<'_> {
    /// The path to one of the container's fields.
    pub fn path<'a>(&'a self, field: &[&'a str]) -> Vec<&'a str> {
        [&["spec", if self.is_init { "initContainers" } else { "containers" }, &self.index], field].concat()
    }

    /// The resource by which the container asks for a GPU of its own, from us or from NVIDIA's plugin.
    pub fn whole_gpu(&self, settings: &Settings) -> Option<&str> {
        let names = self.container.resources.as_ref()?.limits.as_ref()?.keys().map(String::as_str);
        let mut gpus = names.filter(|name| {
            *name == settings.whole_gpu_resource
                || ["nvidia.com/gpu", "nvidia.com/mig-"].iter().any(|prefix| name.starts_with(prefix))
        });
        gpus.find(|name| pod::amount(self.container, name) > 0)
    }
}

/// All of the pod's containers, with those that get a share marked.
pub fn members<'a>(
    pod: &'a Pod,
    spec: &'a PodSpec,
    share: Option<&AdmittedShare>,
    settings: &Settings,
    edits: &mut Edits,
) -> Result<Vec<Member<'a>>, Refusal> {
    let asking = || pod::requests(pod, MEMORY_RESOURCE).map(|(container, _)| container.name.as_str());
    // Containers that ask already come before the default: another webhook may have put one in front since we chose.
    let chosen: HashSet<&str> = match share {
        Some(share) if !share.spec.containers.is_empty() => named_by(share, pod)?.collect(),
        Some(_) if asking().next().is_none() => [default_container(pod, spec, edits)].into(),
        _ => asking().collect(),
    };
    let init = spec.init_containers.iter().flatten().enumerate().map(|indexed| (true, indexed));
    let regular = spec.containers.iter().enumerate().map(|indexed| (false, indexed));
    init.chain(regular)
        .map(|(is_init, (index, container))| {
            let shares_a_gpu = chosen.contains(container.name.as_str());
            let member = Member { container, is_init, shares_a_gpu, index: index.to_string() };
            check(&member, share, settings).map(|()| member)
        })
        .collect()
}

fn named_by<'a>(share: &'a AdmittedShare, pod: &Pod) -> Result<impl Iterator<Item = &'a str>, Refusal> {
    let present = || pod::containers(pod).map(|container| &container.name);
    match share.spec.containers.iter().find(|name| !present().any(|own| own == *name)) {
        None => Ok(share.spec.containers.iter().map(String::as_str)),
        Some(name) => Err(Refusal::ContainerNotFound {
            share: share.name.clone(),
            container: name.clone(),
            present: present().cloned().collect(),
        }),
    }
}

fn default_container<'a>(pod: &'a Pod, spec: &'a PodSpec, edits: &mut Edits) -> &'a str {
    let mut names = spec.containers.iter().map(|container| container.name.as_str());
    let first = names.find(|name| !MESH_PROXIES.contains(name)).unwrap_or(&spec.containers[0].name);
    match pod.annotations().get(DEFAULT_CONTAINER_ANNOTATION) {
        Some(name) if pod::containers(pod).any(|container| container.name == *name) => name,
        Some(name) => {
            edits.warn(format!("the pod lacks its default container {name:?}, so {first:?} gets the GPU"));
            first
        }
        None => first,
    }
}

fn check(member: &Member, share: Option<&AdmittedShare>, settings: &Settings) -> Result<(), Refusal> {
    let container = || member.container.name.clone();
    if member.shares_a_gpu {
        if member.is_init && member.container.restart_policy.as_deref() != Some("Always") {
            return Err(Refusal::PlainInitContainer { container: container() });
        }
        if let Some(resource) = member.whole_gpu(settings) {
            return Err(Refusal::ShareAndWholeGpu { container: container(), resource: resource.into() });
        }
    }
    let limits = member.container.resources.as_ref().and_then(|resources| resources.limits.as_ref());
    let Some(asked) = limits.and_then(|limits| limits.get(MEMORY_RESOURCE)) else { return Ok(()) };
    match share {
        Some(share) => {
            let given = if member.shares_a_gpu { share.spec.memory.gib() } else { 0 };
            if quantity::millis(limits, MEMORY_RESOURCE) == Some(u64::from(given) * 1000) {
                return Ok(());
            }
            let (asked, share) = (asked.0.clone(), share.name.clone());
            Err(Refusal::AmountDiffers { container: container(), asked, share, given })
        }
        None if asked.0.parse::<u16>().is_ok() => Ok(()),
        None => Err(Refusal::AmountNotGib { container: container(), asked: asked.0.clone() }),
    }
}
