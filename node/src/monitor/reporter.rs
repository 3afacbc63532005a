//! Keeps a GPU's status, and sends it and the GPU's events to the front end.

use std::{
    collections::VecDeque,
    mem,
    time::{Duration, Instant, SystemTime},
};

use gpushare_api::gpu::{Health, MpsState, RECENT_FAULT_SECONDS};
use tracing::info;

use super::{
    frontend::{Frontend, GpuEvent, GpuStatus},
    health::HealthTracker,
};
use crate::{allocation::AllocationId, gpu::GpuInfo};

pub struct Reporter {
    pub frontend: Box<dyn Frontend>,
    pub status: GpuStatus,
    /// The current fault's event has been sent.
    fault_reported: bool,
    recent_faults: VecDeque<Instant>,
}

impl Reporter {
    pub fn new(info: GpuInfo, mut frontend: Box<dyn Frontend>) -> Self {
        let status = GpuStatus { info, ..GpuStatus::default() };
        frontend.publish(&status);
        Self { frontend, status, fault_reported: false, recent_faults: VecDeque::new() }
    }

    pub fn record(&mut self, events: impl IntoIterator<Item = GpuEvent>) {
        for event in events {
            let kills = match &event {
                GpuEvent::ProcessesKilled { container, killed, .. } => Some((container, *killed)),
                GpuEvent::ContainerKilled { container, .. } | GpuEvent::ContainerStopped { container, .. } => {
                    Some((container, 1))
                }
                _ => None,
            };
            if let Some((container, kills)) = kills {
                self.status.usage.entry(container.clone()).or_default().kills += kills;
            }
            self.frontend.record(&self.status.info, event);
        }
    }

    /// A fault of the shared daemon lasts several polls, and is reported once.
    pub fn record_fault(&mut self, cause: String, affected: Vec<AllocationId>, now: Instant) {
        if !affected.is_empty() && !mem::replace(&mut self.fault_reported, true) {
            self.count_fault(now);
            self.record([GpuEvent::Fault { cause, affected }]);
        }
    }

    fn count_fault(&mut self, now: Instant) {
        (self.status.faults, self.status.last_fault) = (self.status.faults + 1, Some(SystemTime::now()));
        self.recent_faults.push_back(now);
    }

    pub fn publish(&mut self, health: &HealthTracker, now: Instant) {
        let status = &mut self.status;
        let before = mem::replace(&mut status.health, health.health);
        (status.message, status.has_passed_check) = (health.message.clone(), health.has_passed_check);
        match status.health {
            Health::Failed => (status.first_check_done, status.broken, status.mps) = (true, true, MpsState::Down),
            Health::Healthy => status.broken = false,
            Health::Starting | Health::Faulted => {}
        }
        if health.health != before {
            let reason = health.message.clone().unwrap_or_default();
            info!(gpu = status.info.uuid, health = ?health.health, "{reason}");
            if health.health == Health::Failed {
                self.count_fault(now);
                self.record([GpuEvent::Failed { reason }]);
            } else if health.health == Health::Healthy
                && (mem::take(&mut self.fault_reported) || before == Health::Failed)
            {
                self.record([GpuEvent::Recovered]);
            }
        }
        self.recent_faults.retain(|at| now - *at < Duration::from_secs(RECENT_FAULT_SECONDS));
        self.status.recent_faults = self.recent_faults.len() as u32;
        self.frontend.publish(&self.status);
    }
}
