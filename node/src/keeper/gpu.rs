//! One GPU's MPS daemons: the shared one, and the extra ones that quarantine asks for. Carries out a request on them.

use std::{collections::BTreeMap, iter, sync::Arc, time::Duration};

use super::{
    daemon::Daemon,
    descriptors::DescriptorHolder,
    protocol::{DaemonRequest, DaemonStatus},
};
use crate::{
    driver::DriverSearch,
    state_dir::{DaemonId, SHARED_DAEMON, StateDir},
};

/// Whose processes a daemon serves.
#[derive(Clone, Copy, PartialEq)]
pub enum Users {
    /// Everyone's, which needs root and a recent driver. Their descriptors are held.
    All,
    /// Only those of the user who runs it. An ordinary user may copy only a descendant's descriptors, so the caller must
    /// have them held.
    Own,
}

pub struct GpuDaemons {
    start_daemon: Box<dyn Fn(DaemonId) -> Arc<Daemon> + Send>,
    holder: Option<Arc<DescriptorHolder>>,
    shared: Arc<Daemon>,
    extra: BTreeMap<DaemonId, Arc<Daemon>>,
}

impl GpuDaemons {
    pub fn start(gpu: String, state_dir: StateDir, search: DriverSearch, users: Users) -> Self {
        let holder = (users == Users::All).then(DescriptorHolder::start);
        let start_daemon = Box::new({
            let holder = holder.clone();
            move |id| Daemon::start(gpu.clone(), id, state_dir.clone(), search.clone(), users, holder.clone())
        });
        Self { shared: start_daemon(SHARED_DAEMON), start_daemon, holder, extra: BTreeMap::new() }
    }

    pub fn restart_unreachable(&self) {
        self.all().for_each(|daemon| daemon.restart_if_unreachable());
    }

    pub fn stop(&self) {
        self.all().for_each(|daemon| daemon.stop());
    }

    fn all(&self) -> impl Iterator<Item = &Arc<Daemon>> {
        iter::once(&self.shared).chain(self.extra.values())
    }

    pub fn handle(&mut self, request: &DaemonRequest) -> DaemonStatus {
        if request.restart {
            self.shared.kill_group();
        }
        request.restart_extra.iter().filter_map(|id| self.extra.get(id)).for_each(|daemon| daemon.kill_group());
        if let Some(wanted) = &request.extra_daemons {
            self.extra.extract_if(.., |id, _| !wanted.contains(id)).for_each(|(_, daemon)| daemon.stop());
            for id in wanted.iter().filter(|id| **id != SHARED_DAEMON) {
                self.extra.entry(*id).or_insert_with(|| (self.start_daemon)(*id));
            }
        }
        let extra_daemons = Some(self.extra.iter().map(|(id, daemon)| (*id, daemon.status())).collect());
        let mut status = DaemonStatus { extra_daemons, ..self.shared.status() };
        if let Some(holder) = &self.holder {
            holder.update(Duration::from_secs(request.hold_seconds), &request.stopped, &mut status);
            request.clients.iter().for_each(|pid| holder.watch(*pid));
        }
        status
    }
}
