//! Decides a product's SM count target, from its shape and type alone, so that a process's answers repeat.

/// The target of a small product. Under a compute cap of 18 to 28 SMs cuBLAS gives wrong results, so avoid those.
pub const LEAN_SMS: i32 = 16;

/// The GPUs and versions of cuBLAS on which `cargo xtask gpu test_frameworks test_compute_caps` has checked answers.
const CHECKED_GPUS: [&str; 2] = ["NVIDIA H100 80GB HBM3", "NVIDIA H200"];
const CHECKED_VERSIONS: [[i32; 3]; 1] = [[13, 1, 0]];

/// Up to these sizes, a product takes about as long to launch as to run on [`LEAN_SMS`].
const MAX_OPERATIONS_16_BIT: f64 = 6e8;
const MAX_OPERATIONS_32_BIT: f64 = 6e7;
const MAX_BYTES: f64 = (8 << 20) as f64;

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
    pub fn is_small(&self) -> bool {
        let (bytes_each, max_operations) = match self.data_type {
            FP16 | BF16 => (2.0, MAX_OPERATIONS_16_BIT),
            FP32 => (4.0, MAX_OPERATIONS_32_BIT),
            _ => return false,
        };
        let [m, n, k, batches] = [self.m, self.n, self.k, self.batches].map(|size| size as f64);
        2.0 * m * n * k * batches <= max_operations && (m * k + k * n + m * n) * batches * bytes_each <= MAX_BYTES
    }
}

/// `usable_sms` is what the process's compute cap leaves it.
pub fn applies_to_gpu(name: &str, usable_sms: i32) -> bool {
    CHECKED_GPUS.contains(&name) && usable_sms > LEAN_SMS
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
        for (what, data_type, [m, n, k, batches], small) in [
            ("an encoder's layer for one sentence", FP16, [2048, 128, 512, 1], true),
            ("the same in bf16", BF16, [2048, 128, 512, 1], true),
            ("the same in fp32, which is slower", FP32, [2048, 128, 512, 1], false),
            ("the same for 32 sentences", FP16, [2048, 4096, 512, 1], false),
            ("the same as a batch of products", FP16, [2048, 128, 512, 32], false),
            ("one token through a small decoder's layer", FP16, [3072, 1, 768, 1], true),
            ("one token through a large decoder's, which is bound by memory", FP16, [4096, 1, 4096, 1], false),
            ("a little fp32", FP32, [256, 256, 256, 1], true),
            ("a type that was not checked", FP64, [8, 8, 8, 1], false),
            ("sizes whose product overflows", FP16, [1 << 32, 1 << 32, 1 << 32, 1 << 32], false),
        ] {
            assert_eq!(Product { data_type, m, n, k, batches }.is_small(), small, "{what}");
        }
    }

    #[test]
    fn only_a_checked_gpu_with_more_sms_than_the_target_gets_one() {
        assert!(applies_to_gpu("NVIDIA H200", 66));
        assert!(!applies_to_gpu("NVIDIA H200", 16));
        assert!(!applies_to_gpu("NVIDIA H200 NVL", 66));
    }
}
