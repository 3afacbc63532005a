//! Decides when a process that has asked on the start socket may start CUDA.
//!
//! It waits while its container's exiting or dead processes have memory that a neighbour may need: MPS would let it
//! take the whole share again. It also waits for its MPS daemon, and for a context.

use tokio::sync::oneshot;

use super::{
    clients::ClientTracker,
    contexts::{self, ContextGrant},
    frontend::GpuEvent,
    killer::Killer,
    snapshot::Snapshot,
    usage::{Container, container_of, has_room_to_start},
};
use crate::process::ProcessTable;

/// A process that waits. It goes on when this is dropped.
pub struct CudaStart {
    pub pid: u32,
    pub reply: oneshot::Sender<()>,
}

#[derive(Default)]
pub struct CudaStarts {
    waiting: Vec<CudaStart>,
    room_is_wanted: bool,
}

#[derive(Default)]
pub struct Decided {
    pub started: Vec<CudaStart>,
    pub events: Vec<GpuEvent>,
}

impl CudaStarts {
    pub fn push(&mut self, start: CudaStart) {
        self.waiting.push(start);
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Whether a process waits for another container to give up a context.
    pub fn room_is_wanted(&self) -> bool {
        self.room_is_wanted
    }

    /// Lets every process go on.
    pub fn clear(&mut self) {
        *self = Self::default();
    }

    /// `daemon_is_ready` says whether a container's MPS daemon would take a new client.
    pub fn decide(
        &mut self,
        seen: &Snapshot,
        daemon_is_ready: impl Fn(&Container) -> bool,
        clients: &mut ClientTracker,
        table: &dyn ProcessTable,
        killer: &mut Killer,
    ) -> Decided {
        let (mut decided, has_room) =
            (Decided::default(), has_room_to_start(seen.containers, seen.sample, seen.releasing));
        self.room_is_wanted = false;
        for start in std::mem::take(&mut self.waiting).into_iter().filter(|start| !start.reply.is_closed()) {
            let Ok(process) = table.open(start.pid) else { continue };
            let Some(owner) = process.owner() else { continue };
            let Some(container) = container_of(seen.containers, &owner) else { continue };
            // A new monitor does not know whose the processes were that died before it started.
            let may_be_own = |pid: &u32| clients.container_of(*pid).is_none_or(|id| *id == container.allocation.id);
            let has_held_memory = seen.releasing.iter().any(may_be_own);
            let may_ask = daemon_is_ready(container) && (has_room || !has_held_memory);
            match if may_ask { contexts::grant(seen, clients, container) } else { ContextGrant::Undecided } {
                ContextGrant::Undecided => self.waiting.push(start),
                ContextGrant::NeedsRoom => {
                    self.room_is_wanted = true;
                    self.waiting.push(start);
                }
                ContextGrant::Granted => {
                    clients.on_start(start.pid, container.id(), owner, seen.now);
                    decided.started.push(start);
                }
                ContextGrant::Refused => {
                    killer.kill(process);
                    let contexts = container.mps_clients().count();
                    decided.events.push(GpuEvent::TooManyContexts { container: container.id(), contexts });
                }
            }
        }
        decided
    }
}
