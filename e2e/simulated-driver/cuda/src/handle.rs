//! The handles that the library gives to its callers.

/// A context, module or function as the caller holds it; never zero.
pub type Handle = u64;
