//! Plain data for the unit tests.

use gpushare_api::{compute_limit::Chip, node::Health};
use proptest::test_runner::{Config, RngSeed};

use crate::{
    gpu::Card,
    state::{GpuState, Holding, State},
};

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), ..Config::default() }
}

/// A 16 GiB card with an H100's chip, whose UUID is `GPU-<index>`.
pub fn card(index: u32) -> Card {
    let (uuid, model) = (format!("GPU-{index}"), "Test GPU".into());
    let chip = Chip { compute_capability: Some((9, 0)), sm_count: Some(132) };
    Card { index, minor: 7 - index, uuid, model, chip, memory_mib: 16384, reserved_mib: 0, unfit: None }
}

/// The container `model` of the pod `pod`, whose UID is its name, on GPU 0.
pub fn holding(pod: &str, gib: Option<u32>) -> Holding {
    let (gpu, namespace, container) = ("GPU-0".into(), "team".into(), "model".into());
    Holding { gpu, namespace, pod: pod.into(), pod_uid: pod.into(), container, gib, ..Holding::default() }
}

/// A registered plugin with `count` healthy GPUs.
pub fn serving(count: u32, holdings: Vec<Holding>) -> State {
    let gpu = |index| GpuState { card: card(index), health: Health::Healthy, proven: true, ..GpuState::default() };
    State {
        driver: Some(Ok("580".into())),
        streams: [1; 3],
        gpus: (0..count).map(|index| (index, gpu(index))).collect(),
        holdings: Some(holdings),
        ..State::default()
    }
}
