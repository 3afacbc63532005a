//! How the driver reaches a container on this node, and what that adds to the response to `Allocate`.

use std::path::PathBuf;

use gpushare_api::names::VISIBLE_DEVICES_ENV;
use gpushare_node::gpu::GpuInfo;

use super::{cdi::DRIVER_DEVICE, mounts::Mounts};
use crate::proto::device_plugin::{CdiDevice, ContainerAllocateResponse, DeviceSpec, Mount};

const COMMON_NODES: [&str; 3] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"];

#[derive(Clone, Debug, PartialEq)]
pub enum Method {
    /// NVIDIA's runtime reads each UUID, after this prefix, from `NVIDIA_VISIBLE_DEVICES`.
    Runtime {
        prefix: &'static str,
    },
    /// The node's CDI spec of this kind has a device for each UUID.
    Cdi {
        kind: String,
    },
    /// gpushare's CDI spec, with this content, has the driver.
    DriverSpec(serde_json::Value),
    Mounts(Mounts),
}

impl Method {
    /// As the chart's `driver.injection` names it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Runtime { .. } => "Runtime",
            Self::Cdi { .. } | Self::DriverSpec(_) => "CDI",
            Self::Mounts(_) => "Mounts",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub method: Method,
    /// The node's folder with the device nodes, and the names of those that exist.
    pub device_dir: PathBuf,
    pub device_nodes: Vec<String>,
}

impl Plan {
    /// The driver and these GPUs, and no others.
    pub fn response(&self, gpus: &[&GpuInfo]) -> ContainerAllocateResponse {
        let mut response = ContainerAllocateResponse::default();
        let named = |prefix: &str| gpus.iter().map(|gpu| format!("{prefix}{}", gpu.uuid)).collect::<Vec<_>>();
        // CUDA images ask the NVIDIA runtime for every GPU, so the variable is always set.
        let mut visible = "void".to_owned();
        match &self.method {
            Method::Runtime { prefix } => visible = named(prefix).join(","),
            Method::Cdi { kind } => {
                response.cdi_devices = named(&format!("{kind}=")).into_iter().map(|name| CdiDevice { name }).collect();
            }
            Method::DriverSpec(_) => {
                let (kind, name) = DRIVER_DEVICE;
                response.cdi_devices.push(CdiDevice { name: format!("{kind}={name}") });
            }
            Method::Mounts(mounts) => response.mounts.extend(mounts.iter().map(|(container, host)| Mount {
                container_path: container.display().to_string(),
                host_path: host.display().to_string(),
                read_only: true,
            })),
        }
        response.envs.insert(VISIBLE_DEVICES_ENV.into(), visible);

        // Device nodes are listed even with the NVIDIA runtime: when systemd reloads, it revokes access that only a
        // hook gave.
        if !matches!(self.method, Method::Cdi { .. }) {
            let names = gpus.iter().map(|gpu| format!("nvidia{}", gpu.minor)).chain(COMMON_NODES.map(String::from));
            response.devices.extend(names.filter(|name| self.device_nodes.contains(name)).map(|name| DeviceSpec {
                container_path: format!("/dev/{name}"),
                host_path: self.device_dir.join(name).display().to_string(),
                permissions: "rw".into(),
            }));
        }
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{gpu_info, injection_plan};

    #[test]
    fn each_method_names_the_containers_gpus_and_no_others() {
        let response = |method| {
            let response = Plan { method, ..injection_plan() }.response(&[&gpu_info(0), &gpu_info(1)]);
            let cdi: Vec<_> = response.cdi_devices.iter().map(|device| device.name.as_str()).collect();
            (response.envs["NVIDIA_VISIBLE_DEVICES"].clone(), cdi.join(","), response.devices.len())
        };
        for (method, visible, cdi, device_nodes) in [
            (Method::Runtime { prefix: "" }, "GPU-0,GPU-1", "", 4),
            (Method::Runtime { prefix: "a/b=" }, "a/b=GPU-0,a/b=GPU-1", "", 4),
            (Method::Cdi { kind: "a/b".into() }, "void", "a/b=GPU-0,a/b=GPU-1", 0),
            (Method::DriverSpec(Default::default()), "void", "gpushare.dev/driver=nvidia", 4),
        ] {
            assert_eq!(response(method), (visible.into(), cdi.into(), device_nodes));
        }
    }
}
