//! `libnvidia-ml.so.1`. Every call asks the kernel afresh; a device's handle is its index on the node plus one.
//!
//! # Safety
//! Every function asks of its pointers what NVML asks.
#![allow(non_snake_case, clippy::missing_safety_doc)]

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::Mutex;
use std::time::Duration;

use simulated_driver::cards::{CUDA_VERSION, DRIVER_VERSION, has_nvlink};
use simulated_driver::connection::{Connection, own_driver};
use simulated_driver::devices;
use simulated_driver::protocol::{DriverRequest, Events, GpuSnapshot, ProcessMemory};

type Device = usize;
type NvmlResult<T = ()> = Result<T, Error>;

const XID_CRITICAL_ERROR: u64 = 8;
const P2P_CAPS_INDEX_NVLINK: c_uint = 2;
const P2P_STATUS_OK: c_uint = 0;
const P2P_STATUS_NOT_SUPPORTED: c_uint = 5;
const NO_INSTANCE: c_uint = c_uint::MAX;

#[derive(Clone, Copy)]
enum Error {
    InvalidArgument = 2,
    NotSupported = 3,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
    Timeout = 10,
    GpuIsLost = 15,
}

#[repr(C)]
pub struct MemoryV2 {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
pub struct ProcessInfo {
    pid: c_uint,
    bytes: u64,
    instances: [c_uint; 2],
}

#[repr(C)]
pub struct EventData {
    device: Device,
    kind: u64,
    xid: u64,
    instances: [c_uint; 2],
}

pub struct EventSet {
    gpus: Mutex<Vec<usize>>,
    /// The position in the kernel's log up to which events have been given out.
    next: Mutex<usize>,
}

fn kernel() -> NvmlResult<Connection> {
    Connection::to_kernel().map_err(|_| Error::DriverNotLoaded)
}

fn all_gpus() -> NvmlResult<Vec<GpuSnapshot>> {
    kernel()?.request(DriverRequest::Gpus).map_err(|_| Error::DriverNotLoaded)
}

fn reachable_gpus() -> NvmlResult<Vec<GpuSnapshot>> {
    all_gpus().map(devices::reachable)
}

fn working(gpu: GpuSnapshot) -> NvmlResult<GpuSnapshot> {
    if gpu.lost { Err(Error::GpuIsLost) } else { Ok(gpu) }
}

fn gpu(device: Device) -> NvmlResult<GpuSnapshot> {
    working(all_gpus()?.into_iter().nth(device.wrapping_sub(1)).ok_or(Error::InvalidArgument)?)
}

fn events(from: usize, gpus: Vec<usize>, timeout: Duration) -> NvmlResult<Events> {
    kernel()?.request(DriverRequest::Events { from, gpus, timeout }).map_err(|_| Error::DriverNotLoaded)
}

unsafe fn put<T>(out: *mut T, value: T) -> NvmlResult {
    if out.is_null() {
        return Err(Error::InvalidArgument);
    }
    unsafe { out.write_unaligned(value) };
    Ok(())
}

unsafe fn put_text(out: *mut u8, length: c_uint, text: &str) -> NvmlResult {
    if text.len() >= length as usize {
        return Err(Error::InsufficientSize);
    }
    text.bytes().chain([0]).enumerate().try_for_each(|(at, byte)| unsafe { put(out.wrapping_add(at), byte) })
}

unsafe fn put_processes(
    device: Device,
    count: *mut c_uint,
    out: *mut ProcessInfo,
    wanted: fn(&ProcessMemory) -> bool,
) -> NvmlResult {
    let processes: Vec<_> = gpu(device)?.processes.into_iter().filter(wanted).collect();
    let count = unsafe { count.as_mut() }.ok_or(Error::InvalidArgument)?;
    if std::mem::replace(count, processes.len() as c_uint) < *count {
        return Err(Error::InsufficientSize);
    }
    processes.iter().enumerate().try_for_each(|(at, &ProcessMemory { pid, bytes, .. })| unsafe {
        put(out.wrapping_add(at), ProcessInfo { pid, bytes, instances: [NO_INSTANCE; 2] })
    })
}

simulated_driver::export! {
    Error;

    fn nvmlInit | nvmlInit_v2 | nvmlInitWithFlags() {
        devices::open(devices::CONTROL_NODE).map_err(|_| Error::DriverNotLoaded)?;
        all_gpus().map(drop)
    }
    fn nvmlShutdown() { Ok(()) }
    fn nvmlSystemGetDriverVersion(out: *mut u8, length: c_uint) {
        let given = own_driver().and_then(|driver| std::fs::read_to_string(driver.join("version")));
        put_text(out, length, given.as_deref().map_or(DRIVER_VERSION, str::trim))
    }
    fn nvmlSystemGetCudaDriverVersion | nvmlSystemGetCudaDriverVersion_v2(out: *mut c_int) { put(out, CUDA_VERSION) }

    fn nvmlDeviceGetCount | nvmlDeviceGetCount_v2(out: *mut c_uint) { put(out, reachable_gpus()?.len() as c_uint) }
    fn nvmlDeviceGetHandleByIndex | nvmlDeviceGetHandleByIndex_v2(index: c_uint, out: *mut Device) {
        let gpu = reachable_gpus()?.into_iter().nth(index as usize).ok_or(Error::InvalidArgument)?;
        put(out, working(gpu)?.index + 1)
    }
    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, out: *mut Device) {
        let uuid = CStr::from_ptr(uuid.as_ref().ok_or(Error::InvalidArgument)?).to_string_lossy();
        let gpu = reachable_gpus()?.into_iter().find(|gpu| gpu.card.uuid_text() == uuid).ok_or(Error::NotFound)?;
        put(out, working(gpu)?.index + 1)
    }

    fn nvmlDeviceGetIndex(device: Device, out: *mut c_uint) {
        let index = gpu(device)?.index;
        put(out, reachable_gpus()?.iter().position(|gpu| gpu.index == index).ok_or(Error::NotFound)? as c_uint)
    }
    fn nvmlDeviceGetUUID(device: Device, out: *mut u8, length: c_uint) { put_text(out, length, &gpu(device)?.card.uuid_text()) }
    fn nvmlDeviceGetName(device: Device, out: *mut u8, length: c_uint) { put_text(out, length, &gpu(device)?.card.name) }
    fn nvmlDeviceGetMinorNumber(device: Device, out: *mut c_uint) { put(out, gpu(device)?.card.minor as c_uint) }
    fn nvmlDeviceGetMemoryAffinity(device: Device, _size: c_uint, out: *mut u64, _scope: c_uint) { gpu(device).and_then(|_| put(out, 1)) }
    fn nvmlDeviceGetP2PStatus(first: Device, second: Device, capability: c_uint, out: *mut c_uint) {
        let (first, second) = (gpu(first)?, gpu(second)?);
        let is_linked = has_nvlink((first.index, &first.card), (second.index, &second.card));
        put(out, if capability == P2P_CAPS_INDEX_NVLINK && is_linked { P2P_STATUS_OK } else { P2P_STATUS_NOT_SUPPORTED })
    }
    fn nvmlDeviceGetComputeMode(device: Device, out: *mut c_uint) { gpu(device).and_then(|_| put(out, 0)) }
    fn nvmlDeviceGetMigMode(device: Device, current: *mut c_uint, pending: *mut c_uint) {
        gpu(device)?;
        put(current, 0).and(put(pending, 0))
    }
    fn nvmlDeviceGetCudaComputeCapability(device: Device, major: *mut c_int, minor: *mut c_int) {
        let capability = gpu(device)?.card.chip.compute_capability;
        put(major, capability.0).and(put(minor, capability.1))
    }
    fn nvmlDeviceGetNumGpuCores(device: Device, out: *mut c_uint) { put(out, gpu(device)?.card.chip.cuda_cores()) }
    fn nvmlDeviceGetMemoryInfo(device: Device, out: *mut [u64; 3]) {
        let gpu = gpu(device)?;
        put(out, [gpu.card.bytes, gpu.card.bytes.saturating_sub(gpu.used()), gpu.used()])
    }
    fn nvmlDeviceGetMemoryInfo_v2(device: Device, out: *mut MemoryV2) {
        let (gpu, version) = (gpu(device)?, out.as_ref().ok_or(Error::InvalidArgument)?.version);
        let (total, used) = (gpu.card.bytes, gpu.used());
        put(out, MemoryV2 { version, total, reserved: 0, free: total.saturating_sub(used), used })
    }
    fn nvmlDeviceGetUtilizationRates(device: Device, out: *mut [c_uint; 2]) {
        put(out, [if gpu(device)?.busy { 100 } else { 0 }, 0])
    }
    fn nvmlDeviceGetComputeRunningProcesses_v2 | nvmlDeviceGetComputeRunningProcesses_v3(
        device: Device, count: *mut c_uint, out: *mut ProcessInfo
    ) {
        put_processes(device, count, out, |process| process.bytes > 0)
    }
    fn nvmlDeviceGetMPSComputeRunningProcesses_v2 | nvmlDeviceGetMPSComputeRunningProcesses_v3(
        device: Device, count: *mut c_uint, out: *mut ProcessInfo
    ) {
        put_processes(device, count, out, |process| process.mps_client)
    }
    fn nvmlDeviceGetGraphicsRunningProcesses_v3(device: Device, count: *mut c_uint, out: *mut ProcessInfo) {
        put_processes(device, count, out, |_| false)
    }

    fn nvmlDeviceGetSupportedEventTypes(device: Device, out: *mut u64) {
        gpu(device).and_then(|_| put(out, XID_CRITICAL_ERROR))
    }
    fn nvmlEventSetCreate(out: *mut *mut EventSet) {
        let next = events(0, Vec::new(), Duration::ZERO)?.next;
        put(out, Box::into_raw(Box::new(EventSet { gpus: Mutex::default(), next: Mutex::new(next) })))
    }
    fn nvmlEventSetFree(set: *mut EventSet) {
        drop(Box::from_raw(set.as_mut().ok_or(Error::InvalidArgument)?));
        Ok(())
    }
    fn nvmlDeviceRegisterEvents(device: Device, kinds: u64, set: *const EventSet) {
        let (gpu, set) = (gpu(device)?, set.as_ref().ok_or(Error::InvalidArgument)?);
        if kinds & XID_CRITICAL_ERROR == 0 {
            return Err(Error::NotSupported);
        }
        set.gpus.lock().expect("no holder of the lock panics").push(gpu.index);
        Ok(())
    }
    fn nvmlEventSetWait | nvmlEventSetWait_v2(set: *const EventSet, out: *mut EventData, milliseconds: c_uint) {
        let set = set.as_ref().ok_or(Error::InvalidArgument)?;
        let gpus = set.gpus.lock().expect("no holder of the lock panics").clone();
        let mut next = set.next.lock().expect("no holder of the lock panics");
        let events = events(*next, gpus, Duration::from_millis(milliseconds.into()))?;
        *next = events.next;
        let xid = events.xid.ok_or(Error::Timeout)?;
        put(out, EventData { device: xid.gpu + 1, kind: XID_CRITICAL_ERROR, xid: xid.code, instances: [NO_INSTANCE; 2] })
    }
}
