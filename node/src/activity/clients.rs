//! What a GPU's connected processes have said, and which of them may burst. Nothing here does I/O.

use std::collections::BTreeMap;

use super::protocol::Message;
use crate::allocation::Owner;

/// One container cannot take every connection. MPS serves 48 processes.
const MAX_CONNECTIONS_PER_OWNER: usize = 64;
/// A container's processes report a window within about a second of each other.
const WINDOWS_KEPT: usize = 16;

pub type ConnectionId = u64;

struct Client {
    pid: u32,
    owner: Owner,
    is_active: bool,
    partition: Option<Partition>,
}

/// In percent of the GPU's SMs. It wraps around.
#[derive(Clone, Copy)]
struct Partition {
    position: u8,
    size: u8,
}

impl Partition {
    fn cells(self) -> impl Iterator<Item = usize> {
        (0..self.size).map(move |cell| (usize::from(self.position) + usize::from(cell)) % 100)
    }
}

/// What one run of a container has reported since the monitor last asked.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Increase {
    pub busy_slots: u64,
    pub unconfined_launches: u64,
}

#[derive(Default)]
struct Reported {
    /// The slots that have been counted, by window.
    windows: BTreeMap<u64, u32>,
    increase: Increase,
}

#[derive(Debug, Default)]
pub struct Report {
    /// The connected processes, each with whether it can burst.
    pub processes: BTreeMap<u32, bool>,
    pub increases: Vec<(Owner, Increase)>,
}

#[derive(Default)]
pub struct Clients {
    connected: BTreeMap<ConnectionId, Client>,
    last_id: ConnectionId,
    /// The processes that could have work on the GPU. None until the monitor has looked.
    on_gpu: Option<BTreeMap<u32, Option<Owner>>>,
    reported: BTreeMap<Owner, Reported>,
}

impl Clients {
    /// The process counts as active until it says otherwise.
    pub fn connect(&mut self, pid: u32, owner: Owner) -> Option<ConnectionId> {
        let own = self.connected.values().filter(|client| client.owner == owner).count();
        (own < MAX_CONNECTIONS_PER_OWNER).then(|| {
            self.last_id += 1;
            self.connected.insert(self.last_id, Client { pid, owner, is_active: true, partition: None });
            self.last_id
        })
    }

    pub fn disconnect(&mut self, id: ConnectionId) {
        self.connected.remove(&id);
    }

    /// Returns whether that can change what a process is to be told.
    pub fn on_message(&mut self, id: ConnectionId, message: Message) -> bool {
        let free_position = if let Message::CanBurst { limit, .. } = message { self.free_position(limit) } else { 0 };
        let Some(client) = self.connected.get_mut(&id) else { return false };
        let Reported { windows, increase } = self.reported.entry(client.owner.clone()).or_default();
        match message {
            Message::CanBurst { limit, position } => {
                client.partition = Some(Partition { position: position.unwrap_or(free_position), size: limit });
            }
            Message::Active | Message::Idle => client.is_active = message == Message::Active,
            Message::Busy { window, slots } => {
                let counted = windows.entry(window).or_default();
                increase.busy_slots += u64::from((slots & !*counted).count_ones());
                *counted |= slots;
                if windows.len() > WINDOWS_KEPT {
                    windows.pop_first();
                }
            }
            Message::Unconfined { launches } => {
                increase.unconfined_launches = increase.unconfined_launches.saturating_add(launches);
            }
        }
        !matches!(message, Message::Busy { .. } | Message::Unconfined { .. })
    }

    /// The first position at which a new partition overlaps least with the others.
    fn free_position(&self, size: u8) -> u8 {
        let mut users = [0u32; 100];
        let partitions = self.connected.values().filter_map(|client| client.partition);
        partitions.flat_map(Partition::cells).for_each(|cell| users[cell] += 1);
        let overlap =
            |position: &u8| Partition { position: *position, size }.cells().map(|cell| users[cell]).sum::<u32>();
        (0..100).min_by_key(overlap).unwrap_or(0)
    }

    /// None unless the process can burst.
    pub fn position(&self, id: ConnectionId) -> Option<u8> {
        Some(self.connected.get(&id)?.partition?.position)
    }

    /// Whether every process of every other container is known to be idle.
    pub fn may_burst(&self, id: ConnectionId) -> bool {
        let (Some(own), Some(on_gpu)) = (self.connected.get(&id), &self.on_gpu) else { return false };
        let is_connected = |pid: u32| self.connected.values().any(|client| client.pid == pid);
        self.connected.values().all(|client| client.owner == own.owner || !client.is_active)
            && on_gpu.iter().all(|(pid, owner)| owner.as_ref() == Some(&own.owner) || is_connected(*pid))
    }

    /// Returns whether they have changed.
    pub fn set_processes(&mut self, on_gpu: BTreeMap<u32, Option<Owner>>) -> bool {
        self.on_gpu.replace(on_gpu) != self.on_gpu
    }

    pub fn take_report(&mut self) -> Report {
        let increases =
            self.reported.iter_mut().map(|(owner, each)| (owner.clone(), std::mem::take(&mut each.increase)));
        let report = Report {
            processes: self.connected.values().map(|client| (client.pid, client.partition.is_some())).collect(),
            increases: increases.collect(),
        };
        self.reported.retain(|owner, _| self.connected.values().any(|client| client.owner == *owner));
        report
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owner(workload: &str) -> Owner {
        Owner { workload: workload.into(), container_id: workload.into(), container: None }
    }

    fn connect(clients: &mut Clients, pid: u32, workload: &str, first: Message) -> ConnectionId {
        let id = clients.connect(pid, owner(workload)).unwrap();
        clients.on_message(id, first);
        id
    }

    fn can_burst(limit: u8) -> Message {
        Message::CanBurst { limit, position: None }
    }

    #[test]
    fn a_process_bursts_only_while_every_other_container_is_known_to_be_idle() {
        let mut clients = Clients::default();
        let own = connect(&mut clients, 1, "a", can_burst(50));
        assert!(!clients.may_burst(own), "nothing is known of the GPU yet");
        let on_gpu = [(1, "a"), (2, "a"), (3, "b")].map(|(pid, workload)| (pid, Some(owner(workload))));
        clients.set_processes(on_gpu.clone().into());
        assert!(!clients.may_burst(own), "the neighbour has no library");

        let neighbour = connect(&mut clients, 3, "b", Message::Idle);
        connect(&mut clients, 4, "a", Message::Active);
        assert!(clients.may_burst(own), "the container's own processes do not count");
        clients.on_message(neighbour, Message::Active);
        assert!(!clients.may_burst(own));
        clients.on_message(neighbour, Message::Idle);
        clients.set_processes(on_gpu.iter().cloned().chain([(5, None)]).collect());
        assert!(!clients.may_burst(own), "a process outside every container has no library either");

        clients.set_processes(on_gpu.into());
        assert!(clients.may_burst(own));
        clients.disconnect(neighbour);
        assert!(!clients.may_burst(own), "the neighbour lives on without its connection");
    }

    #[test]
    fn partitions_are_kept_apart_and_keep_their_positions() {
        let mut clients = Clients::default();
        let reconnected = Message::CanBurst { limit: 25, position: Some(25) };
        let ids = [reconnected, can_burst(50), can_burst(25), can_burst(50)].map(|m| connect(&mut clients, 1, "a", m));
        assert_eq!(ids.map(|id| clients.position(id).unwrap()), [25, 50, 0, 0]);
    }

    #[test]
    fn a_slot_counts_once_for_a_container_also_after_its_processes_have_exited() {
        let mut clients = Clients::default();
        for (pid, workload, slots) in [(1, "a", 0b0011), (2, "a", 0b0110), (3, "b", 0b0001)] {
            let id = connect(&mut clients, pid, workload, Message::Busy { window: 9, slots });
            clients.disconnect(id);
        }
        let increases = clients.take_report().increases;
        assert_eq!(Vec::from_iter(increases.iter().map(|(_, increase)| increase.busy_slots)), [3, 1]);
        assert!(clients.take_report().increases.is_empty());
    }

    #[test]
    fn one_container_cannot_take_every_connection() {
        let mut clients = Clients::default();
        assert_eq!((0..100).filter_map(|pid| clients.connect(pid, owner("a"))).count(), MAX_CONNECTIONS_PER_OWNER);
        assert!(clients.connect(100, owner("b")).is_some());
    }
}
