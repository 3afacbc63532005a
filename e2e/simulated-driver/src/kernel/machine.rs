//! The rules of GPUs and MPS servers, with no I/O: who holds memory, whose work is in flight, and whom a fault reaches.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::cards::CardSpec;
use crate::protocol::{
    CudaError, CudaResult, Events, GpuSnapshot, Id, Injection, Limits, MIB, Pid, ProcessMemory, ServerStatus, Xid,
};

/// A context costs a fixed part, and a part for each multiprocessor that it may use.
const CONTEXT_BYTES: u64 = 30 * MIB;
const MULTIPROCESSOR_BYTES: u64 = 37 * MIB / 10;
const SERVER_BYTES: u64 = 66 * MIB;
const PAGE_BYTES: u64 = 2 * MIB;
const CONTEXTS_PER_SERVER: usize = 48;
const XID_PAGE_FAULT: u64 = 31;
const XID_OFF_THE_BUS: u64 = 79;
const APPLICATION_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];

struct Gpu {
    card: CardSpec,
    lost: bool,
    /// The error with which all work on it fails, until it is restored.
    broken: Option<CudaError>,
}

struct Server {
    pid: Pid,
    gpus: Vec<usize>,
    faulted: bool,
    /// The client that the log names for each fault. It is the oldest, because a real server may name an innocent one.
    blamed: Vec<Pid>,
}

/// A living process that has called `cuInit`.
struct Client {
    pid: Pid,
    server: Option<Id>,
    /// Once set, every later call fails with it.
    error: Option<CudaError>,
}

/// It outlives its client for as long as anyone holds its descriptor.
struct Context {
    client: Id,
    pid: Pid,
    server: Option<Id>,
    gpu: usize,
    limits: Limits,
    allocated: u64,
    busy_until: Instant,
}

impl Context {
    fn bytes(&self) -> u64 {
        let overhead = CONTEXT_BYTES + MULTIPROCESSOR_BYTES * u64::from(self.limits.multiprocessors);
        overhead.next_multiple_of(PAGE_BYTES) + self.allocated
    }
}

pub struct Machine {
    now: Instant,
    last_id: Id,
    gpus: Vec<Gpu>,
    servers: BTreeMap<Id, Server>,
    clients: BTreeMap<Id, Client>,
    contexts: BTreeMap<Id, Context>,
    xids: Vec<Xid>,
}

impl Machine {
    pub fn new(cards: Vec<CardSpec>) -> Self {
        Self {
            now: Instant::now(),
            last_id: 0,
            gpus: cards.into_iter().map(|card| Gpu { card, lost: false, broken: None }).collect(),
            servers: BTreeMap::new(),
            clients: BTreeMap::new(),
            contexts: BTreeMap::new(),
            xids: Vec::new(),
        }
    }

    pub fn advance(&mut self, now: Instant) {
        self.now = now;
    }

    fn next_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    pub fn snapshots(&self) -> Vec<GpuSnapshot> {
        (0..self.gpus.len()).map(|index| self.gpu_snapshot(index)).collect()
    }

    fn gpu_snapshot(&self, index: usize) -> GpuSnapshot {
        let contexts = || self.contexts.values().filter(|context| context.gpu == index);
        let mut processes = BTreeMap::new();
        for (&id, server) in self.servers.iter().filter(|(_, server)| server.gpus.contains(&index)) {
            processes.insert(id, ProcessMemory { pid: server.pid, bytes: SERVER_BYTES, mps_client: false });
            for (&id, client) in self.clients.iter().filter(|(_, client)| client.server == Some(id)) {
                processes.insert(id, ProcessMemory { pid: client.pid, bytes: 0, mps_client: true });
            }
        }
        for context in contexts() {
            let first = ProcessMemory { pid: context.pid, bytes: 0, mps_client: context.server.is_some() };
            processes.entry(context.client).or_insert(first).bytes += context.bytes();
        }
        GpuSnapshot {
            index,
            card: self.gpus[index].card.clone(),
            lost: self.gpus[index].lost,
            busy: contexts().any(|context| context.busy_until > self.now),
            processes: processes.into_values().collect(),
        }
    }

    pub fn events(&self, from: usize, gpus: &[usize]) -> Events {
        match self.xids.iter().enumerate().skip(from).find(|(_, xid)| gpus.contains(&xid.gpu)) {
            Some((position, &xid)) => Events { xid: Some(xid), next: position + 1 },
            None => Events { xid: None, next: self.xids.len() },
        }
    }

    pub fn attach(&mut self, pid: Pid, server: Option<Id>) -> CudaResult<Id> {
        if let Some(server) = server
            && self.servers.get(&server).ok_or(CudaError::MpsConnectionFailed)?.faulted
        {
            return Err(CudaError::MpsServerNotReady);
        }
        let id = self.next_id();
        self.clients.insert(id, Client { pid, server, error: None });
        Ok(id)
    }

    pub fn client_exited(&mut self, client: Id) {
        self.clients.remove(&client);
        self.recover_servers();
    }

    pub fn create_context(&mut self, client: Id, gpu: usize, limits: Limits) -> CudaResult<Id> {
        let &Client { pid, server, error } = self.clients.get(&client).ok_or(CudaError::NotInitialized)?;
        if let Some(error) = error.or(self.gpus.get(gpu).ok_or(CudaError::InvalidDevice)?.broken) {
            return Err(error);
        }
        let neighbours = self.contexts.values().filter(|other| (other.server, other.gpu) == (server, gpu));
        // A dead client's context does not count, even while its descriptors are held.
        if server.is_some()
            && neighbours.filter(|other| self.clients.contains_key(&other.client)).count() >= CONTEXTS_PER_SERVER
        {
            return Err(CudaError::MpsMaxClientsReached);
        }
        let context = Context { client, pid, server, gpu, limits, allocated: 0, busy_until: self.now };
        if self.available_bytes(&context) < context.bytes() {
            return Err(CudaError::OutOfMemory);
        }
        let id = self.next_id();
        self.contexts.insert(id, context);
        Ok(id)
    }

    pub fn destroy_context(&mut self, context: Id) {
        self.contexts.remove(&context);
    }

    /// A dead client's memory is unmapped now. Work still in flight then faults, and under MPS a fault is shared.
    pub fn descriptors_closed(&mut self, context: Id) {
        if let Some(Context { server: Some(server), gpu, busy_until, .. }) = self.contexts.remove(&context)
            && busy_until > self.now
        {
            self.xids.push(Xid { gpu, code: XID_PAGE_FAULT });
            self.fault_server(server, CudaError::IllegalAddress);
        }
    }

    /// The lesser of the card's free memory and what is left of the limit of this context's process.
    fn available_bytes(&self, context: &Context) -> u64 {
        let gpu = self.gpu_snapshot(context.gpu);
        let own = self.contexts.values().filter(|other| (other.client, other.gpu) == (context.client, context.gpu));
        let of_limit = context.limits.bytes.unwrap_or(u64::MAX).saturating_sub(own.map(Context::bytes).sum());
        gpu.card.bytes.saturating_sub(gpu.used()).min(of_limit)
    }

    fn usable_context(&mut self, context: Id) -> CudaResult<&mut Context> {
        let context = self.contexts.get_mut(&context).ok_or(CudaError::InvalidContext)?;
        let client = self.clients.get(&context.client).ok_or(CudaError::InvalidContext)?;
        client.error.map_or(Ok(context), Err)
    }

    pub fn free_memory(&mut self, context: Id) -> CudaResult<u64> {
        self.usable_context(context)?;
        Ok(self.available_bytes(&self.contexts[&context]))
    }

    pub fn set_allocated(&mut self, context: Id, bytes: u64) -> CudaResult<()> {
        let available = self.free_memory(context)?;
        let context = self.usable_context(context)?;
        let pages = bytes.checked_next_multiple_of(PAGE_BYTES).filter(|&pages| pages <= context.allocated + available);
        context.allocated = pages.ok_or(CudaError::OutOfMemory)?;
        Ok(())
    }

    pub fn launch(&mut self, context: Id, lasts: Duration, fault: Option<CudaError>) -> CudaResult<()> {
        let now = self.now;
        let context = self.usable_context(context)?;
        context.busy_until = context.busy_until.max(now) + lasts;
        let Context { client, server, gpu, .. } = *context;
        if let Some(error) = fault {
            self.xids.push(Xid { gpu, code: XID_PAGE_FAULT });
            match server {
                Some(server) => self.fault_server(server, error),
                None => self.fail(error, |id, _| id == client),
            }
        }
        Ok(())
    }

    pub fn pending(&mut self, context: Id) -> CudaResult<Duration> {
        let now = self.now;
        Ok(self.usable_context(context)?.busy_until.saturating_duration_since(now))
    }

    pub fn start_server(&mut self, pid: Pid, gpus: Vec<usize>) -> CudaResult<Id> {
        if gpus.is_empty() || gpus.iter().any(|&gpu| self.gpus.get(gpu).is_none_or(|gpu| gpu.broken.is_some())) {
            return Err(CudaError::MpsConnectionFailed);
        }
        let id = self.next_id();
        self.servers.insert(id, Server { pid, gpus, faulted: false, blamed: Vec::new() });
        Ok(id)
    }

    pub fn server_exited(&mut self, server: Id) {
        self.servers.remove(&server);
        self.fail(CudaError::MpsRpcFailure, |_, client| client.server == Some(server));
        self.cancel_work(|context| context.server == Some(server));
    }

    pub fn server_status(&self, server: Id) -> CudaResult<ServerStatus> {
        let clients = self.clients.values().filter(|client| client.server == Some(server));
        Ok(ServerStatus {
            faulted: self.servers.get(&server).ok_or(CudaError::MpsConnectionFailed)?.faulted,
            clients: clients.map(|client| client.pid).collect(),
        })
    }

    pub fn blamed(&self, server: Id, fault: usize) -> CudaResult<Option<Pid>> {
        Ok(self.servers.get(&server).ok_or(CudaError::MpsConnectionFailed)?.blamed.get(fault).copied())
    }

    pub fn terminate_client(&mut self, server: Id, pid: Pid) -> CudaResult<()> {
        if !self.server_status(server)?.clients.contains(&pid) {
            return Err(CudaError::InvalidContext);
        }
        self.fail(CudaError::MpsClientTerminated, |_, client| client.pid == pid);
        Ok(())
    }

    pub fn inject(&mut self, index: usize, injection: Injection) -> CudaResult<()> {
        let gpu = self.gpus.get_mut(index).ok_or(CudaError::InvalidDevice)?;
        let (code, error) = match injection {
            Injection::Restore => {
                (gpu.lost, gpu.broken) = (false, None);
                return Ok(());
            }
            Injection::Fault => (XID_PAGE_FAULT, Some(CudaError::IllegalAddress)),
            Injection::Xid(code) if APPLICATION_XIDS.contains(&code) => (code, None),
            Injection::Xid(code) => (code, Some(*gpu.broken.insert(CudaError::EccUncorrectable))),
            Injection::Lose => {
                gpu.lost = true;
                (XID_OFF_THE_BUS, Some(*gpu.broken.insert(CudaError::LaunchFailed)))
            }
        };
        self.xids.push(Xid { gpu: index, code });
        if let Some(error) = error {
            self.fault_gpu(index, error);
        }
        Ok(())
    }

    fn fault_gpu(&mut self, gpu: usize, error: CudaError) {
        let servers = self.servers.iter().filter(|(_, server)| server.gpus.contains(&gpu)).map(|(&id, _)| id);
        for server in servers.collect::<Vec<_>>() {
            self.fault_server(server, error);
        }
        let users = self.contexts.values().filter(|context| context.gpu == gpu).map(|context| context.client);
        let users: Vec<_> = users.collect();
        self.fail(error, |id, _| users.contains(&id));
    }

    fn fault_server(&mut self, id: Id, error: CudaError) {
        let Some(server) = self.servers.get_mut(&id) else { return };
        if !std::mem::replace(&mut server.faulted, true) {
            let oldest = self.clients.values().find(|client| client.server == Some(id));
            server.blamed.extend(oldest.map(|client| client.pid));
        }
        self.fail(error, |_, client| client.server == Some(id));
        self.cancel_work(|context| context.server == Some(id));
        self.recover_servers();
    }

    /// A server leaves `FAULT` when its last client has exited.
    fn recover_servers(&mut self) {
        for (&id, server) in &mut self.servers {
            server.faulted &= self.clients.values().any(|client| client.server == Some(id));
        }
    }

    fn fail(&mut self, error: CudaError, is_affected: impl Fn(Id, &Client) -> bool) {
        let mut failed = Vec::new();
        for (&id, client) in self.clients.iter_mut().filter(|(id, client)| is_affected(**id, client)) {
            client.error.get_or_insert(error);
            failed.push(id);
        }
        self.cancel_work(|context| failed.contains(&context.client));
    }

    fn cancel_work(&mut self, is_affected: impl Fn(&Context) -> bool) {
        for context in self.contexts.values_mut().filter(|context| is_affected(context)) {
            context.busy_until = self.now;
        }
    }
}
