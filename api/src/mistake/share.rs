//! Mistakes in a GpuShare: sizes in which no CUDA program fits.

use super::Mistake;
use crate::{GpuShareSpec, Size, memory::CONTEXT_MIB, reason::MistakeReason};

/// A number up to this, with a unit below G, is taken for GiB with the wrong unit.
const LARGEST_LIKELY_GIB: f64 = 192.0;

pub fn in_share(spec: &GpuShareSpec) -> Vec<Mistake> {
    let too_small = |size: &&Size| size.mib() < CONTEXT_MIB;
    let memory = Some(&spec.memory).filter(too_small).map(|size| {
        let problem = format!(
            "memory: {size} is less than a CUDA context takes (up to {CONTEXT_MIB} MiB), and is rounded up to 1Gi"
        );
        let cure = match in_gib(size) {
            Some(meant) => format!("write {meant} if you meant GiB"),
            None => "write 1Gi or more".into(),
        };
        Mistake::new(MistakeReason::MemoryTooSmall, problem, cure)
    });
    let per_process = spec.memory_per_process.as_ref().filter(too_small).map(|size| {
        let problem = format!(
            "memoryPerProcess: {size} is less than a CUDA context takes (up to {CONTEXT_MIB} MiB), so processes will \
             run out of memory as they start"
        );
        Mistake::new(MistakeReason::MemoryPerProcessTooSmall, problem, "write 1Gi or more, or leave it out")
    });
    memory.into_iter().chain(per_process).collect()
}

fn in_gib(size: &Size) -> Option<String> {
    let text = size.to_string();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
    (!unit.starts_with(['G', 'T']) && number.parse::<f64>().ok()? <= LARGEST_LIKELY_GIB).then(|| format!("{number}Gi"))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_size_below_one_context_is_a_mistake() {
        for (spec, cures) in [
            (json!({"memory": "1Gi", "memoryPerProcess": "640Mi"}), &[][..]),
            (json!({"memory": "8M"}), &["write 8Gi if you meant GiB"]),
            (json!({"memory": "512Mi"}), &["write 1Gi or more"]),
            (json!({"memory": "0.5Gi"}), &["write 1Gi or more"]),
            (json!({"memory": "4Gi", "memoryPerProcess": "200Mi"}), &["write 1Gi or more, or leave it out"]),
        ] {
            let found = in_share(&from_value(spec.clone()).unwrap());
            assert_eq!(found.iter().map(|mistake| &mistake.cure).collect::<Vec<_>>(), cures, "{spec}");
        }
    }
}
