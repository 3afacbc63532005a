//! Kills one CUDA process without breaking the other clients of its MPS server.

use std::collections::BTreeMap;

use super::{backends::Backends, killer::Killer, usage::OwnedProcess};
use crate::{
    keeper::protocol::DaemonRequest,
    state_dir::{DaemonId, SHARED_DAEMON},
};

pub struct KillContext<'a> {
    pub backends: &'a Backends,
    pub killer: &'a mut Killer,
    /// The clients whose descriptors the keeper will hold after their death.
    pub protected: &'a [u32],
    /// The daemon of each MPS client.
    pub daemons: &'a BTreeMap<u32, DaemonId>,
    /// The request for this GPU's daemon, with no action in it.
    pub keeper_request: DaemonRequest,
}

impl KillContext<'_> {
    /// Returns false if the process has exited since NVML listed it.
    pub async fn kill_safely(&mut self, victim: &OwnedProcess) -> bool {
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
        let mps = (self.backends.mps)(self.daemons.get(&pid).copied().unwrap_or(SHARED_DAEMON));
        if self.killer.kill_client(process, &*mps, protected).await && protected {
            // This lets the keeper free the memory early. If the request fails, it is freed after the full hold.
            let request = DaemonRequest { stopped: vec![pid], ..self.keeper_request.clone() };
            let _ = self.backends.keeper.send(&request).await;
        }
        true
    }
}
