//! Keeps each container within its share by killing processes, and reports processes that run outside MPS.
//!
//! MPS limits each process separately, and a process can remove its own limit. So the total of a container can only be
//! enforced afterwards, from NVML's figures.

use std::collections::BTreeSet;

use super::{
    backends::Backends,
    frontend::GpuEvent,
    killer::Killer,
    usage::{Container, OwnedProcess},
};
use crate::keeper::protocol::DaemonRequest;

#[derive(Default)]
pub struct MemoryCap {
    /// The processes outside MPS that have been reported.
    reported: BTreeSet<u32>,
}

/// What is needed to kill a process without breaking its neighbours.
pub struct KillContext<'a> {
    pub backends: &'a Backends,
    pub killer: &'a mut Killer,
    /// The clients whose descriptors the keeper will hold after their death.
    pub protected: &'a [u32],
    /// The request for this GPU's daemon, with no action in it.
    pub keeper_request: DaemonRequest,
}

impl MemoryCap {
    /// Returns an event for each thing that it found or did.
    pub async fn enforce(&mut self, containers: &[Container<'_>], mut context: KillContext<'_>) -> Vec<GpuEvent> {
        let (mut events, mut all_outside) = (Vec::new(), BTreeSet::new());
        for container in containers {
            let outside: BTreeSet<_> = container.outside_mps().map(|owned| owned.process.pid).collect();
            if !outside.is_subset(&self.reported) {
                events.push(GpuEvent::ProcessOutsideMps { container: container.id() });
            }
            all_outside.extend(outside);
            events.extend(context.bring_within_share(container).await);
        }
        self.reported = all_outside;
        events
    }
}

impl KillContext<'_> {
    async fn bring_within_share(&mut self, container: &Container<'_>) -> Option<GpuEvent> {
        let (used_mib, limit_mib) = (container.used_mib(), container.limit_mib()?);
        let mut killed = 0;
        for victim in container.processes_to_kill() {
            killed += u64::from(self.kill_safely(victim).await);
        }
        if killed > 0 {
            let processes = container.processes.len();
            Some(GpuEvent::ProcessesKilled { container: container.id(), used_mib, limit_mib, killed, processes })
        } else if self.killer.kill_container(container.container_to_kill()?) {
            Some(GpuEvent::ContainerKilled { container: container.id(), used_mib, limit_mib })
        } else {
            None
        }
    }

    /// Returns false if the process has exited since NVML listed it.
    async fn kill_safely(&mut self, victim: &OwnedProcess) -> bool {
        let pid = victim.process.pid;
        // The PID may belong to another container's process by now.
        let opened = self.backends.processes.open(pid).ok();
        let Some(process) = opened.filter(|process| process.owner().as_ref() == Some(&victim.owner)) else {
            return false;
        };
        if !victim.process.through_mps {
            self.killer.kill(process);
            return true;
        }
        let protected = self.protected.contains(&pid);
        if self.killer.kill_client(process, &*self.backends.mps, protected).await && protected {
            // This lets the keeper free the memory early. If the request fails, it is freed after the full hold.
            let request = DaemonRequest { stopped: vec![pid], ..self.keeper_request.clone() };
            let _ = self.backends.keeper.send(&request).await;
        }
        true
    }
}
