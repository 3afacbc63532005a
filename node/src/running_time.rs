//! A time limit for calls whose silence makes a GPU unhealthy.

use std::{pin::pin, time::Duration};

use tokio::time::{self, error::Elapsed};

const STEPS: u32 = 10;

/// As tokio's `timeout`, but a time in which this process is stopped or its machine is paused uses up only one step of
/// the limit. Otherwise the limit would pass on waking, before the answer could be read.
pub async fn timeout<T>(limit: Duration, call: impl Future<Output = T>) -> Result<T, Elapsed> {
    let mut call = pin!(call);
    for _ in 1..STEPS {
        if let Ok(answer) = time::timeout(limit / STEPS, &mut call).await {
            return Ok(answer);
        }
    }
    time::timeout(limit / STEPS, call).await
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::{sync::oneshot, task::yield_now, time::Instant};

    use super::*;

    const LIMIT: Duration = Duration::from_secs(10);

    #[tokio::test(start_paused = true)]
    async fn a_call_that_never_answers_ends_at_the_limit() {
        let began = Instant::now();
        assert!(timeout(LIMIT, pending::<()>()).await.is_err());
        assert_eq!(began.elapsed().as_secs(), LIMIT.as_secs());
    }

    #[tokio::test(start_paused = true)]
    async fn an_answer_that_comes_just_after_a_long_pause_counts() {
        let (answer, call) = oneshot::channel();
        let waiting = tokio::spawn(timeout(LIMIT, call));
        yield_now().await;
        time::advance(LIMIT * 6).await;
        time::sleep(Duration::from_millis(100)).await;
        answer.send(7).unwrap();
        assert_eq!(waiting.await.unwrap(), Ok(Ok(7)));
    }
}
