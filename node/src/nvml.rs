//! Reads the node's GPUs through NVML. Every call here blocks, and none changes a GPU.

use std::{thread, time::Duration};

use anyhow::Context;
use gpushare_api::{compute_limit::Chip, driver::Support};
use nvml_wrapper::{
    Device,
    bitmasks::event::EventTypes,
    enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus},
    enums::{device::UsedGpuMemory, event::XidError},
    error::NvmlError,
};

use crate::{driver::Driver, gpu::GpuInfo};

const MIB: u64 = 1 << 20;
const AFFINITY_SCOPE_NODE: u32 = 0;

pub trait Nvml: Send + Sync {
    fn gpu_count(&self) -> anyhow::Result<u32>;
    fn gpu_info(&self, index: u32) -> anyhow::Result<GpuInfo>;
    /// `None` if processes started while they were being listed. The next call will probably succeed.
    fn sample(&self, uuid: &str) -> anyhow::Result<Option<GpuSample>>;
    /// Passes each of the GPU's Xid errors to `report`. Returns only if the GPU cannot report them.
    fn watch_xids(&self, uuid: &str, report: &dyn Fn(u64));
}

/// NVIDIA's library.
pub struct NvmlLibrary {
    nvml: nvml_wrapper::Nvml,
    pub driver_version: String,
}

impl NvmlLibrary {
    /// Fails if the driver finds no GPU.
    pub fn load(driver: &Driver) -> anyhow::Result<Self> {
        driver.create_device_nodes([])?;
        driver.copy_device_nodes().context("making the GPUs' device nodes")?;
        let nvml = nvml_wrapper::Nvml::builder().lib_path(driver.nvml_path().as_os_str()).init();
        let nvml = nvml.with_context(|| format!("starting NVML from {}", driver.root.display()))?;
        anyhow::ensure!(nvml.device_count()? > 0, "the driver in {} finds no GPU", driver.root.display());
        Ok(Self { driver_version: nvml.sys_driver_version()?, nvml })
    }
}

impl Nvml for NvmlLibrary {
    fn gpu_count(&self) -> anyhow::Result<u32> {
        Ok(self.nvml.device_count()?)
    }

    fn gpu_info(&self, index: u32) -> anyhow::Result<GpuInfo> {
        Ok(gpu_info(&self.nvml, index)?)
    }

    fn sample(&self, uuid: &str) -> anyhow::Result<Option<GpuSample>> {
        match sample(&self.nvml, uuid) {
            Err(NvmlError::InsufficientSize(_)) => Ok(None),
            sample => Ok(Some(sample?)),
        }
    }

    fn watch_xids(&self, uuid: &str, report: &dyn Fn(u64)) {
        watch_xids(&self.nvml, uuid, report);
    }
}

/// A GPU's memory and processes at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuSample {
    pub used_mib: u64,
    pub free_mib: u64,
    pub utilization_percent: Option<u32>,
    pub processes: Vec<GpuProcess>,
}

/// A process with a CUDA context. It stays listed after its death for as long as its descriptors are open.
#[derive(Clone, Debug, PartialEq)]
pub struct GpuProcess {
    pub pid: u32,
    pub used_mib: u64,
    pub through_mps: bool,
}

fn gpu_info(nvml: &nvml_wrapper::Nvml, index: u32) -> Result<GpuInfo, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let memory = device.memory_info()?;
    let chip = chip(&device)?;
    let unsupported = if device.mig_mode().is_ok_and(|mode| mode.current != 0) {
        Some("MIG is on, and gpushare shares only whole cards: turn MIG off to use it".into())
    } else if chip.compute_capability.is_some_and(|(major, _)| major < 7) {
        Some("MPS can limit memory only on Volta and newer GPUs".into())
    } else {
        None
    };
    Ok(GpuInfo {
        index,
        minor: device.minor_number()?,
        driver_version: nvml.sys_driver_version()?,
        uuid: device.uuid()?,
        model: device.name()?,
        chip,
        memory_mib: memory.total / MIB,
        reserved_mib: memory.reserved / MIB,
        numa_node: numa_node(&device)?,
        nvlink_peers: nvlink_peers(nvml, &device, index)?,
        whole_only: Support::of(&nvml.sys_driver_version()?) == Support::TooOld,
        unsupported,
    })
}

fn numa_node(device: &Device) -> Result<Option<u32>, NvmlError> {
    let nodes = if_supported(device.memory_affinity(1, AFFINITY_SCOPE_NODE))?.and_then(|masks| masks.first().copied());
    Ok(nodes.filter(|mask| mask.is_power_of_two()).map(|mask| mask.trailing_zeros()))
}

/// Covers bridges and NVSwitch alike. A neighbour that is lost is no peer.
fn nvlink_peers(nvml: &nvml_wrapper::Nvml, device: &Device, index: u32) -> Result<Vec<u32>, NvmlError> {
    let status = |other| device.p2p_status(&nvml.device_by_index(other)?, P2pCapabilitiesIndex::NvLink);
    Ok((0..nvml.device_count()?)
        .filter(|other| *other != index && matches!(status(*other), Ok(P2pStatus::Ok)))
        .collect())
}

/// NVML has no count of a whole GPU's SMs, but has one of its CUDA cores.
fn chip(device: &Device) -> Result<Chip, NvmlError> {
    let capability = if_supported(device.cuda_compute_capability())?;
    let compute_capability = capability.map(|found| (found.major.unsigned_abs(), found.minor.unsigned_abs()));
    let cores_per_sm = compute_capability.and_then(|capability| match capability {
        (7, _) | (8, 0) => Some(64),
        (8..=12, _) => Some(128),
        _ => None,
    });
    let sm_count = if_supported(device.num_cores())?.zip(cores_per_sm).map(|(cores, per_sm)| cores / per_sm);
    Ok(Chip { compute_capability, sm_count })
}

/// Only a lost GPU is an error here: one that cannot answer the question can still be shared.
fn if_supported<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match answer {
        Err(NvmlError::GpuLost) => Err(NvmlError::GpuLost),
        answer => Ok(answer.ok()),
    }
}

fn sample(nvml: &nvml_wrapper::Nvml, uuid: &str) -> Result<GpuSample, NvmlError> {
    let device = nvml.device_by_uuid(uuid)?;
    // Clients are listed before and after, so that one that starts or exits meanwhile is not seen as outside MPS.
    let mut clients = device.mps_running_compute_processes()?;
    let all = device.running_compute_processes()?;
    clients.splice(..0, device.mps_running_compute_processes()?);

    let mut processes: Vec<GpuProcess> = Vec::new();
    for (info, through_mps) in clients.iter().map(|info| (info, true)).chain(all.iter().map(|info| (info, false))) {
        if processes.iter().all(|known| known.pid != info.pid) {
            let used_mib = match info.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => bytes / MIB,
                UsedGpuMemory::Unavailable => 0,
            };
            processes.push(GpuProcess { pid: info.pid, used_mib, through_mps });
        }
    }
    // A process that has started CUDA and made no context is listed with no memory.
    processes.retain(|process| process.used_mib > 0);

    let memory = device.memory_info()?;
    Ok(GpuSample {
        used_mib: memory.used / MIB,
        free_mib: memory.free / MIB,
        utilization_percent: device.utilization_rates().ok().map(|rates| rates.gpu),
        processes,
    })
}

fn watch_xids(nvml: &nvml_wrapper::Nvml, uuid: &str, report: impl Fn(u64)) {
    loop {
        let registered = nvml.device_by_uuid(uuid).and_then(|device| {
            device.register_events(EventTypes::CRITICAL_XID_ERROR, nvml.create_event_set()?).map_err(|e| e.error)
        });
        match registered {
            Ok(events) => loop {
                match events.wait(5_000).map(|event| event.event_data) {
                    Ok(Some(XidError::Value(xid))) => report(xid),
                    Ok(_) | Err(NvmlError::Timeout) => {}
                    Err(_) => break,
                }
            },
            Err(NvmlError::NotSupported) => return,
            // The GPU is lost, which `sample` reports.
            Err(_) => {}
        }
        thread::sleep(Duration::from_secs(1));
    }
}
