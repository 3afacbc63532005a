//! Keeps each container within its share, and reports processes that run outside MPS.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::Context;
use tokio::time::timeout;
use tracing::warn;

use super::{
    Monitor,
    usage::{Legacy, Sighting, Tenancy},
};
use crate::{
    allocation::limits::limit_mib,
    gpu::nvml::Reading,
    keeper::protocol::Request,
    process::{Origin, Process},
};

/// How long the driver may take to free a dead process's memory once nothing holds it.
const RELEASE_TIME: Duration = Duration::from_secs(2);
/// MPS stops a client's work in about 20 ms. With its descriptors held, it can be killed without that.
const STOP_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Enforcer {
    /// Killed, and not yet gone. Counting their memory again would cost the container another process.
    ending: Vec<Process>,
    /// Processes outside MPS that have had their event.
    reported: BTreeSet<u32>,
    /// Each process that NVML lists, with when its memory was last known to be its own or the keeper's.
    owners: BTreeMap<u32, (Origin, Instant)>,
}

impl Enforcer {
    /// The reading's processes that are alive and in a container. A PID that is `draining` stands for a dead client,
    /// whoever has it now.
    pub fn living(&mut self, reading: &Reading, draining: &[u32]) -> Vec<Sighting> {
        self.ending.retain(|process| !process.has_exited());
        let candidates = reading.processes.iter().filter(|p| !draining.contains(&p.pid) && !self.is_ending(p.pid));
        candidates
            .filter_map(|p| Some(Sighting { process: p.clone(), origin: Process::open(p.pid).ok()?.origin()? }))
            .collect()
    }

    /// `draining` is `None` while the keeper does not say whose memory it holds.
    pub fn legacies(
        &mut self,
        reading: &Reading,
        living: &[Sighting],
        draining: Option<&[u32]>,
        now: Instant,
    ) -> Vec<Legacy> {
        self.owners.retain(|pid, _| reading.processes.iter().any(|process| process.pid == *pid));
        self.owners.extend(living.iter().map(|sighting| (sighting.process.pid, (sighting.origin.clone(), now))));
        let legacies = reading.processes.iter().filter_map(|process| {
            let (origin, explained) = self.owners.get_mut(&process.pid)?;
            if draining.is_none_or(|draining| draining.contains(&process.pid)) {
                *explained = now;
            }
            (now - *explained >= RELEASE_TIME).then(|| Legacy { origin: origin.clone(), used_mib: process.used_mib })
        });
        legacies.collect()
    }

    /// Returns whether the container had a process that was not being ended yet.
    pub fn kill_all(&mut self, container: &Origin) -> bool {
        let before = self.ending.len();
        let processes = container.processes().inspect_err(|error| warn!("listing a container's processes: {error}"));
        processes.into_iter().flatten().for_each(|process| self.kill(process));
        self.ending.len() > before
    }

    pub fn is_ending(&self, pid: u32) -> bool {
        self.ending.iter().any(|process| process.pid() == pid)
    }

    pub fn kill(&mut self, process: Process) {
        match process.kill() {
            Ok(()) if !self.is_ending(process.pid()) => self.ending.push(process),
            Err(error) if !process.has_exited() => warn!(pid = process.pid(), "ending a process: {error}"),
            _ => {}
        }
    }
}

impl Monitor {
    /// `held` are the clients whose descriptors the keeper has.
    pub(super) async fn enforce(&mut self, tenancies: &[Tenancy<'_>], held: &[u32]) {
        let mut outside = BTreeSet::new();
        for tenancy in tenancies {
            let holding = tenancy.holding;
            let strays: BTreeSet<_> = tenancy.strays().map(|stray| stray.process.pid).collect();
            if !strays.is_subset(&self.enforcer.reported) {
                let message = format!(
                    "A process of container {} runs on {} outside MPS: it takes turns with its neighbours and has no \
                     compute cap. Unless MPS was down when it started, its CUDA_MPS_PIPE_DIRECTORY is not as gpushare \
                     set it: leave that alone, and restart the process.",
                    holding.container,
                    self.gpu.title(),
                );
                self.events.warn_pod(holding, "GpuProcessOutsideMps", message);
            }
            outside.extend(strays);

            let mut ended = 0;
            for victim in tenancy.victims() {
                ended += u64::from(self.end_safely(victim, held).await);
            }
            if ended > 0 {
                self.gpu.usage.entry(holding.key()).or_default().kills += ended;
                let message = format!(
                    "Container {} used {} MiB of GPU memory, over its limit of {} MiB, so gpushare ended {ended} of \
                     its {} CUDA processes. Raise the GpuShare's memory, or divide it with memoryPerProcess.",
                    holding.container,
                    tenancy.used_mib(),
                    limit_mib(holding.gib.unwrap_or(0)),
                    tenancy.sightings.len(),
                );
                self.events.warn_pod(holding, "GpuMemoryExceeded", message);
            } else if tenancy.beyond_cure().is_some_and(|container| self.enforcer.kill_all(container)) {
                self.gpu.usage.entry(holding.key()).or_default().kills += 1;
                self.events.forget(holding, "GpuMemoryExceeded");
                let message = format!(
                    "Container {} used {} MiB of GPU memory, over its limit of {} MiB, so gpushare ended it. The memory \
                     was that of dead CUDA processes whose forked children lived on: end those with their parents.",
                    holding.container,
                    tenancy.used_mib(),
                    limit_mib(holding.gib.unwrap_or(0)),
                );
                self.events.warn_pod(holding, "GpuMemoryExceeded", message);
            }
        }
        self.enforcer.reported = outside;
    }

    /// Kills a process without breaking its neighbours. MPS stops its work first, so that the keeper can soon let go of
    /// its memory.
    async fn end_safely(&mut self, victim: &Sighting, held: &[u32]) -> bool {
        let pid = victim.process.pid;
        let same = Process::open(pid).ok().filter(|process| process.origin().as_ref() == Some(&victim.origin));
        let Some(process) = same else { return false };
        if !victim.process.through_mps {
            self.enforcer.kill(process);
            return true;
        }
        let protected = self.plugin.config.hold_seconds > 0 && held.contains(&pid);
        let stopping = timeout(if protected { STOP_PATIENCE } else { Duration::MAX }, self.control.terminate(pid));
        let stopped = stopping.await.context("no answer").flatten();
        self.enforcer.kill(process);
        match stopped {
            Ok(()) if protected => drop(self.ask_keeper(Request { stopped: vec![pid], ..Request::default() }).await),
            Ok(()) => {}
            Err(error) => warn!(pid, "stopping a client's work: {error:#}"),
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::nvml::GpuProcess;

    #[test]
    fn memory_that_outlasts_its_process_and_the_keepers_hold_is_a_legacy() {
        let process = GpuProcess { pid: 1, used_mib: 3000, through_mps: true };
        let origin = Origin { pod_uid: "a".into(), container_id: "c".into() };
        let reading = Reading { processes: vec![process.clone()], ..Reading::default() };
        let (mut enforcer, start) = (Enforcer::default(), Instant::now());
        let mut look = |second, reading, living: &[Sighting], draining: Option<&[u32]>| {
            enforcer.legacies(reading, living, draining, start + Duration::from_secs(second))
        };
        assert_eq!(look(0, &reading, &[Sighting { process, origin: origin.clone() }], Some(&[])), []);
        assert_eq!(look(5, &reading, &[], Some(&[1])), []);
        assert_eq!(look(9, &reading, &[], None), []);
        assert_eq!(look(10, &reading, &[], Some(&[])), []);
        assert_eq!(look(11, &reading, &[], Some(&[])), [Legacy { origin, used_mib: 3000 }]);
        assert_eq!(look(12, &Reading::default(), &[], Some(&[])), []);
    }
}
