//! Keeps what we have tried to make. A refusal is kept too, so that each launch does not ask again.

use crate::{
    SECOND,
    driver::{OUT_OF_MEMORY, Result},
};

pub struct Attempt<T>(Option<(Result<T>, u64)>);

impl<T> Default for Attempt<T> {
    fn default() -> Self {
        Self::NONE
    }
}

impl<T> Attempt<T> {
    pub const NONE: Self = Self(None);

    /// A lack of memory can pass, so that is tried again after a second.
    pub fn get_or_make(&mut self, now: u64, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        self.0.take_if(|(result, at)| matches!(result, Err(OUT_OF_MEMORY)) && now >= *at + SECOND);
        self.0.get_or_insert_with(|| (make(), now)).0.as_ref().map_err(|status| *status)
    }

    pub fn made(&self) -> Option<&T> {
        self.0.as_ref()?.0.as_ref().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::NOT_SUPPORTED;

    #[test]
    fn only_a_lack_of_memory_is_tried_again_and_not_at_once() {
        for (first, later) in [(Ok(1), Ok(1)), (Err(OUT_OF_MEMORY), Ok(2)), (Err(NOT_SUPPORTED), Err(NOT_SUPPORTED))] {
            let mut attempt = Attempt::NONE;
            assert_eq!(attempt.get_or_make(0, || first).copied(), first);
            assert_eq!(attempt.get_or_make(SECOND - 1, || Ok(2)).copied(), first);
            assert_eq!(attempt.get_or_make(SECOND, || Ok(2)).copied(), later);
        }
    }
}
