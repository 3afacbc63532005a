//! Refuses to start an MPS daemon that is too old, whose own message would be "Cannot find MPS control daemon process".
//!
//! The keeper does not load NVML, and old MPS programs have no option that prints their version. They do hold it as a
//! C string.

use std::fs;

use gpushare_api::driver::{Support, too_old};

use crate::driver::Driver;

pub fn check(driver: &Driver) -> anyhow::Result<()> {
    match embedded_version(&fs::read(driver.mps_control_path())?) {
        Some(version) if Support::of(version) == Support::TooOld => anyhow::bail!(too_old(version)),
        _ => Ok(()),
    }
}

/// The highest string that has the form of a driver's version, such as `550.163.01` or `555.58`.
fn embedded_version(program: &[u8]) -> Option<&str> {
    let is_number = |part: &str| (2..=3).contains(&part.len()) && part.bytes().all(|byte| byte.is_ascii_digit());
    let candidates = program.split(|byte| *byte == 0).filter(|text| text.len() <= 11 && text.get(3) == Some(&b'.'));
    candidates.filter_map(|text| str::from_utf8(text).ok()).filter(|text| text.split('.').all(is_number)).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_string_in_the_form_of_a_version_counts() {
        assert_eq!(embedded_version(b"\x7fELF\x00GLIBC_2.17\x00550.163.01\x00127.0.0.1\x00"), Some("550.163.01"));
        assert_eq!(embedded_version(b"\x00100.00\x00580.82\x00"), Some("580.82"));
        assert_eq!(embedded_version(b"\x00since 535.54\x00535.\x00535.54a\x00"), None);
    }
}
