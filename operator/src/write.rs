//! Helpers for the operator's writes to the API server: its field manager, a timeout, and ignoring objects that are
//! gone.

use std::time::Duration;

use kube::api::PatchParams;
use tokio::time::timeout;

use crate::OPERATOR;

/// One request that hangs must not hold up the writes behind it for long.
const TIMEOUT: Duration = Duration::from_secs(20);

pub fn as_operator() -> PatchParams {
    PatchParams { field_manager: Some(OPERATOR.into()), ..PatchParams::default() }
}

/// Makes a request about an object that may have been deleted meanwhile, which leaves nothing to do.
pub async fn unless_gone<T>(request: impl Future<Output = kube::Result<T>>) -> anyhow::Result<()> {
    match timeout(TIMEOUT, request).await? {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        outcome => Ok(outcome.map(drop)?),
    }
}

/// The value of a metric's label `outcome`.
pub fn outcome(result: &anyhow::Result<()>) -> &'static str {
    if result.is_ok() { "Succeeded" } else { "Failed" }
}
