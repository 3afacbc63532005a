//! Chooses which of a pod's containers get the GPU, and refuses a pod in which they cannot.

use std::collections::HashSet;

use gpushare_api::{
    names::{DEFAULT_CONTAINER_ANNOTATION, MEMORY_RESOURCE},
    pod, quantity,
    record::AdmittedShare,
};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::ResourceExt;

use super::{patch::PatchBuilder, refusal::Refusal, settings::Settings};

/// One of the pod's containers.
pub struct PodContainer<'a> {
    pub spec: &'a Container,
    pub is_init: bool,
    pub shares_a_gpu: bool,
    index: String,
}

impl PodContainer<'_> {
    /// Whether it exits before the next container starts.
    pub fn is_plain_init(&self) -> bool {
        self.is_init && self.spec.restart_policy.as_deref() != Some("Always")
    }

    /// The path to one of the container's fields.
    pub fn path<'a>(&'a self, field: &[&'a str]) -> Vec<&'a str> {
        [&["spec", if self.is_init { "initContainers" } else { "containers" }, &self.index], field].concat()
    }

    /// The resource by which the container requests a whole GPU, from gpushare or from NVIDIA's device plugin.
    pub fn whole_gpu(&self, settings: &Settings) -> Option<&str> {
        let names = self.spec.resources.as_ref()?.limits.as_ref()?.keys().map(String::as_str);
        let mut gpus = names.filter(|name| {
            *name == settings.whole_gpu_resource
                || ["nvidia.com/gpu", "nvidia.com/mig-"].iter().any(|prefix| name.starts_with(prefix))
        });
        gpus.find(|name| pod::amount(self.spec, name) > 0)
    }
}

/// All of the pod's containers, with those that get a share marked.
pub fn choose<'a>(
    pod: &'a Pod,
    spec: &'a PodSpec,
    share: Option<&AdmittedShare>,
    settings: &Settings,
    patch: &mut PatchBuilder,
) -> Result<Vec<PodContainer<'a>>, Refusal> {
    let asking = || pod::requests(pod, MEMORY_RESOURCE).map(|(container, _)| container.name.as_str());
    // Containers that already request GPU memory win over the default container. On a second run, another webhook may
    // have put a new container first.
    let chosen: HashSet<&str> = match share {
        Some(share) if !share.spec.containers.is_empty() => named_by(share, pod)?.collect(),
        Some(_) if asking().next().is_none() => [default_container(pod, spec, patch)].into(),
        _ => asking().collect(),
    };
    let init = spec.init_containers.iter().flatten().enumerate().map(|indexed| (true, indexed));
    let regular = spec.containers.iter().enumerate().map(|indexed| (false, indexed));
    init.chain(regular)
        .map(|(is_init, (index, spec))| {
            let shares_a_gpu = chosen.contains(spec.name.as_str());
            let container = PodContainer { spec, is_init, shares_a_gpu, index: index.to_string() };
            check(&container, share, settings).map(|()| container)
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

fn default_container<'a>(pod: &'a Pod, spec: &'a PodSpec, patch: &mut PatchBuilder) -> &'a str {
    let chosen = &pod::default_container(pod).unwrap_or(&spec.containers[0]).name;
    if let Some(name) = pod.annotations().get(DEFAULT_CONTAINER_ANNOTATION).filter(|name| *name != chosen) {
        patch.warn(format!("the pod lacks its default container {name:?}, so {chosen:?} gets the GPU"));
    }
    chosen
}

fn check(container: &PodContainer, share: Option<&AdmittedShare>, settings: &Settings) -> Result<(), Refusal> {
    let name = || container.spec.name.clone();
    if let Some(resource) = container.whole_gpu(settings).filter(|_| container.shares_a_gpu) {
        return Err(Refusal::ShareAndWholeGpu { container: name(), resource: resource.into() });
    }
    let limits = container.spec.resources.as_ref().and_then(|resources| resources.limits.as_ref());
    let Some(asked) = limits.and_then(|limits| limits.get(MEMORY_RESOURCE)) else { return Ok(()) };
    match share {
        Some(share) => {
            let given = if container.shares_a_gpu { share.spec.memory.gib() } else { 0 };
            if quantity::millis(limits, MEMORY_RESOURCE) == Some(u64::from(given) * 1000) {
                return Ok(());
            }
            let (asked, share) = (asked.0.clone(), share.name.clone());
            Err(Refusal::AmountDiffers { container: name(), asked, share, given })
        }
        None if asked.0.parse::<u16>().is_ok() => Ok(()),
        None => Err(Refusal::AmountNotGib { container: name(), asked: asked.0.clone() }),
    }
}
