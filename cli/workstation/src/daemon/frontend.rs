//! Connects one GPU's monitor to the runs: gives it their shares and their processes, and tells them its events.

use gpushare_api::gpu::MAX_CONTEXTS;
use gpushare_node::{
    allocation::{Allocation, AllocationId, Owner},
    gpu::GpuInfo,
    monitor::{Frontend, GpuEvent, GpuStatus},
    process::ProcFs,
};
use tokio::sync::watch;
use tracing::info;

use super::{
    booking::{self, Holder},
    runs::{Run, Runs},
};
use crate::{processes, protocol::FromDaemon};

/// A process belongs to the nearest supervisor above it.
pub fn processes(runs: watch::Sender<Runs>) -> ProcFs {
    ProcFs::new(move |pid| {
        let id = processes::ancestors(pid).find(|above| runs.borrow().all.iter().any(|run| run.id == *above))?;
        Some(Owner { workload: id.to_string(), container_id: id.to_string(), container: None })
    })
}

pub fn holder(runs: &Runs, gpu: &GpuInfo, run: &Run) -> Holder {
    let (pid, command) = (run.join.pid, run.join.command.clone());
    Holder { pid, command, booked_gib: run.join.settings.gib(), used_mib: runs.usage(&gpu.uuid, run).used_mib }
}

/// What all of the run's processes may use now.
pub fn limit_gib(runs: &Runs, gpu: &GpuInfo, run: &Run) -> u32 {
    let others = runs.booked_on(&gpu.uuid).filter(|other| other.id != run.id).map(|other| holder(runs, gpu, other));
    let external_gib = gpu.gib_lost_to(runs.statuses.get(&gpu.uuid).map_or(0, |status| status.external_mib));
    run.join.settings.gib().unwrap_or_else(|| booking::leftover_gib(gpu.shareable_gib(), external_gib, others))
}

pub struct RunsFrontend {
    pub gpu: GpuInfo,
    pub runs: watch::Sender<Runs>,
}

impl Frontend for RunsFrontend {
    fn allocations(&mut self) -> Vec<Allocation> {
        let runs = self.runs.borrow();
        let allocation = |run: &Run| Allocation {
            id: run.allocation_id(),
            container_id: Some(run.id.to_string()),
            memory_gib: Some(limit_gib(&runs, &self.gpu, run)),
            unbooked: run.join.settings.memory.is_none(),
            burst: run.join.settings.compute_burst,
            template: run.id.to_string(),
            ..Allocation::default()
        };
        runs.booked_on(&self.gpu.uuid).map(allocation).collect()
    }

    fn is_managed_elsewhere(&self) -> bool {
        false
    }

    fn is_active(&self, workload: &str) -> bool {
        self.runs.borrow().booked_on(&self.gpu.uuid).any(|run| run.allocation_id().workload == workload)
    }

    fn publish(&mut self, status: &GpuStatus) {
        self.runs.send_modify(|runs| drop(runs.statuses.insert(self.gpu.uuid.clone(), status.clone())));
    }

    fn record(&mut self, gpu: &GpuInfo, event: GpuEvent) {
        info!(gpu = gpu.uuid, "{event:?}");
        let Some((concerned, text)) = describe(gpu, event) else { return };
        let runs = self.runs.borrow();
        let is_concerned = |run: &&Run| concerned.as_ref().is_none_or(|ids| ids.contains(&run.allocation_id()));
        runs.on(&gpu.uuid).filter(is_concerned).for_each(|run| run.send(FromDaemon::Say(text.clone())));
    }
}

/// The runs that the event concerns, where `None` stands for all on the GPU, and what they are told.
fn describe(gpu: &GpuInfo, event: GpuEvent) -> Option<(Option<Vec<AllocationId>>, String)> {
    let (index, driver) = (gpu.index, &gpu.driver_version);
    let over =
        |used_mib, limit_mib| format!("the run used {used_mib} MiB of GPU memory, over its limit of {limit_mib} MiB");
    let raise = "Raise --memory, or divide it with --memory-per-process";
    let (concerned, text) = match event {
        GpuEvent::Failed { reason } => return Some((None, format!("GPU {index} is out of service: {reason}"))),
        GpuEvent::Fault { cause, affected } => (
            affected,
            format!(
                "on GPU {index} {cause}, which breaks the CUDA processes of all your runs there. This run is ended, and \
                 may be innocent. Start it again; if this repeats, try each program alone under compute-sanitizer"
            ),
        ),
        GpuEvent::ProcessesKilled { container, used_mib, limit_mib, killed, processes } => (
            vec![container],
            format!("{}, so {killed} of its {processes} CUDA processes were killed. {raise}", over(used_mib, limit_mib)),
        ),
        GpuEvent::ContainerKilled { container, used_mib, limit_mib }
        | GpuEvent::ContainerStopped { container, used_mib, limit_mib } => {
            (vec![container], format!("{}, and stayed over it, so it was killed. {raise}", over(used_mib, limit_mib)))
        }
        GpuEvent::MemoryTaken { victims, external_mib } => {
            let taker = external_mib.map_or("another run went over its share".into(), |mib| {
                format!("other programs, which nvidia-smi lists, use about {mib} MiB")
            });
            (victims, format!("on GPU {index} {taker}, so an allocation within this run's share may fail"))
        }
        GpuEvent::ProcessOutsideMps { container } => (
            vec![container],
            "a process runs outside MPS, where it only takes turns with the others: leave CUDA_MPS_PIPE_DIRECTORY in its \
             environment as gpushare sets it"
                .into(),
        ),
        GpuEvent::TooManyContexts { container, contexts } => (
            vec![container],
            format!(
                "the run had {contexts} of the GPU's {MAX_CONTEXTS} MPS contexts, so its newest CUDA processes were killed \
                 to leave one for each other run. Run fewer, or use threads"
            ),
        ),
        GpuEvent::NewerLibcuda { container, version, killed: true } => (
            vec![container],
            format!(
                "a process was killed because its libcuda {version} is newer than the driver {driver}, and hung MPS: take \
                 CUDA's folder compat off LD_LIBRARY_PATH"
            ),
        ),
        GpuEvent::CannotBurst { container } => (
            vec![container],
            format!(
                "a process cannot burst, and has a plain compute cap instead. It needs glibc 2.35 or later, \
                 CUDA_INJECTION64_PATH as gpushare sets it, and a driver whose functions gpushare knows (this is {driver})"
            ),
        ),
        GpuEvent::WorkUnconfined { container } => (
            vec![container],
            "the run launched work that could not be kept to its compute limit while another run was busy, such as a \
             cooperative kernel. If that slows the others, leave out --compute-burst"
                .into(),
        ),
        // The CUDA hook tells of a newer libcuda itself, and the rest are about containers and quarantine.
        _ => return None,
    };
    Some((Some(concerned), text))
}
