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

pub struct GpuDaemons {
    start_daemon: Box<dyn Fn(DaemonId) -> Arc<Daemon> + Send>,
    holder: Arc<DescriptorHolder>,
    shared: Arc<Daemon>,
    extra: BTreeMap<DaemonId, Arc<Daemon>>,
}

impl GpuDaemons {
    pub fn start(gpu: String, state_dir: StateDir, search: DriverSearch) -> Self {
        let holder = DescriptorHolder::start();
        let start_daemon = Box::new({
            let holder = holder.clone();
            move |id| Daemon::start(gpu.clone(), id, state_dir.clone(), search.clone(), holder.clone())
        });
        Self { shared: start_daemon(SHARED_DAEMON), start_daemon, holder, extra: BTreeMap::new() }
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Daemon>> {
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
        self.holder.update(Duration::from_secs(request.hold_seconds), &request.stopped, &mut status);
        request.clients.iter().for_each(|pid| self.holder.watch(*pid));
        status
    }
}
