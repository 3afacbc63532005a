//! The program `kubectl-gpushare`, which kubectl runs as `kubectl gpushare`.

use std::process::ExitCode;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    kubectl_gpushare::run().await.unwrap_or_else(|error| {
        eprintln!("error: {}", kubectl_gpushare::explain(&error));
        ExitCode::from(2)
    })
}
