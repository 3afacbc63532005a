//! The limits that an MPS process takes from its environment.

/// `CUDA_MPS_ACTIVE_THREAD_PERCENTAGE`, if it is set to something that counts.
pub fn thread_percentage() -> Option<f64> {
    parse_percentage(&std::env::var("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").ok()?)
}

pub fn parse_percentage(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|&percentage| percentage > 0.0 && percentage <= 100.0)
}

/// Reads `CUDA_MPS_PINNED_DEVICE_MEM_LIMIT` into a limit for each device. One bad entry drops them all.
pub fn memory_limits(text: &str, devices: usize) -> Vec<Option<u64>> {
    let mut limits = vec![None; devices];
    for entry in text.split(',') {
        match parse_entry(entry) {
            Some((ordinal, bytes)) if ordinal < devices => limits[ordinal] = Some(bytes),
            _ => return vec![None; devices],
        }
    }
    limits
}

fn parse_entry(entry: &str) -> Option<(usize, u64)> {
    let (ordinal, size) = entry.split_once('=')?;
    let (number, unit) = size.split_at(size.find(|c: char| !c.is_ascii_digit())?);
    let unit: u64 = match unit {
        "M" | "MB" => 1 << 20,
        "G" | "GB" => 1 << 30,
        _ => return None,
    };
    Some((ordinal.parse().ok()?, unit.checked_mul(number.parse().ok()?)?))
}
