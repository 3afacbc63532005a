//! Decides a product's SM count target, from its shape and type alone, so that a process's answers repeat.

/// The targets of a small product. Under a compute cap of 18 to 28 SMs cuBLAS gives wrong results, so avoid those.
const TINY_SMS: i32 = 8;
const LEAN_SMS: i32 = 16;
const WIDE_SMS: i32 = 32;

/// The GPUs and versions of cuBLAS on which `cargo xtask gpu test_frameworks test_compute_caps` has checked answers.
const CHECKED_GPUS: [&str; 1] = ["NVIDIA H200"];
const CHECKED_VERSIONS: [[i32; 3]; 1] = [[13, 1, 0]];

/// Up to these sizes, a product takes about as long to launch as to run on [`LEAN_SMS`].
const MAX_OPERATIONS_16_BIT: f64 = 6e8;
const MAX_OPERATIONS_32_BIT: f64 = 6e7;
const MAX_BYTES: f64 = (8 << 20) as f64;
/// A product with an eighth of that work and memory loses little on half as many SMs.
const TINY_PART: f64 = 0.125;
/// A product with this much work and this large a result is slowed down by [`LEAN_SMS`], and uses more of them well.
const MIN_WIDE_OPERATIONS: f64 = 2.5e8;
const MIN_WIDE_RESULT: f64 = (1 << 18) as f64;

/// Values of `cudaDataType`.
pub const FP32: u32 = 0;
pub const FP16: u32 = 2;
const BF16: u32 = 14;

/// `batches` products of an `m` by `k` and a `k` by `n` matrix.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub data_type: u32,
    pub m: u64,
    pub n: u64,
    pub k: u64,
    pub batches: u64,
}

impl Product {
    /// None unless it is small. `usable_sms` is what the process's compute cap leaves it.
    pub fn target(&self, usable_sms: i32) -> Option<i32> {
        let (bytes_each, max_operations) = match self.data_type {
            FP16 | BF16 => (2.0, MAX_OPERATIONS_16_BIT),
            FP32 => (4.0, MAX_OPERATIONS_32_BIT),
            _ => return None,
        };
        let [m, n, k, batches] = [self.m, self.n, self.k, self.batches].map(|size| size as f64);
        let (operations, result) = (2.0 * m * n * k * batches, m * n * batches);
        let bytes = (m * k + k * n + m * n) * batches * bytes_each;
        let target = match f64::max(operations / max_operations, bytes / MAX_BYTES) {
            ..=TINY_PART => TINY_SMS,
            ..=1.0 if operations >= MIN_WIDE_OPERATIONS && result >= MIN_WIDE_RESULT => WIDE_SMS,
            ..=1.0 => LEAN_SMS,
            _ => return None,
        };
        (target < usable_sms).then_some(target)
    }
}

pub fn applies_to_gpu(name: &str) -> bool {
    CHECKED_GPUS.contains(&name)
}

pub fn applies_to_version(version: [i32; 3]) -> bool {
    CHECKED_VERSIONS.contains(&version)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_product_is_small_if_both_its_arithmetic_and_its_memory_are() {
        const FP64: u32 = 1;
        for (what, data_type, [m, n, k, batches], target) in [
            ("an encoder's layer for one sentence", FP16, [2048, 128, 512, 1], Some(32)),
            ("its next layer, with a smaller result", FP16, [512, 128, 2048, 1], Some(16)),
            ("its smallest layer", FP16, [512, 128, 512, 1], Some(8)),
            ("as little work, with more to read", FP16, [768, 1, 768, 1], Some(16)),
            ("a convolution with a large result and little work", FP16, [256, 3136, 64, 1], Some(16)),
            ("the first in bf16", BF16, [2048, 128, 512, 1], Some(32)),
            ("in fp32, which is slower", FP32, [2048, 128, 512, 1], None),
            ("for 32 sentences", FP16, [2048, 4096, 512, 1], None),
            ("as a batch of products", FP16, [2048, 128, 512, 32], None),
            ("one token through a small decoder's layer", FP16, [3072, 1, 768, 1], Some(16)),
            ("one token through a large decoder's, which is bound by memory", FP16, [4096, 1, 4096, 1], None),
            ("a little fp32", FP32, [256, 256, 256, 1], Some(16)),
            ("a type that was not checked", FP64, [8, 8, 8, 1], None),
            ("sizes whose product overflows", FP16, [1 << 32, 1 << 32, 1 << 32, 1 << 32], None),
        ] {
            assert_eq!(Product { data_type, m, n, k, batches }.target(66), target, "{what}");
        }
    }

    #[test]
    fn only_a_checked_gpu_with_more_sms_than_the_target_gets_one() {
        assert!(applies_to_gpu("NVIDIA H200") && !applies_to_gpu("NVIDIA H200 NVL"));
        let targets =
            |n| [16, 32, 34].map(|sms| Product { data_type: FP16, m: 2048, n, k: 512, batches: 1 }.target(sms));
        assert_eq!((targets(1), targets(128)), ([None, Some(16), Some(16)], [None, None, Some(32)]));
        let tiny = Product { data_type: FP16, m: 64, n: 64, k: 64, batches: 1 };
        assert_eq!((tiny.target(8), tiny.target(14)), (None, Some(8)));
    }
}
