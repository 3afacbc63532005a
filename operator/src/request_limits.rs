//! Limits the size, rate and duration of HTTP requests, for the webhook and the extender. Size and rate are checked
//! before a request's body is read.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    body::HttpBody,
    extract::{Request, State},
    http::{StatusCode, header::RETRY_AFTER},
    middleware::Next,
    response::{IntoResponse, Response},
};
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout},
};

/// The API server itself takes no object above 3 MiB.
pub const MAX_BODY_BYTES: u32 = 4 << 20;
const MAX_BYTES_IN_FLIGHT: usize = 32 << 20;
const MAX_PER_SECOND: u32 = 2000;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Debug, PartialEq)]
enum LimitExceeded {
    Size,
    Rate,
}

pub struct RequestLimits {
    bytes: Semaphore,
    /// The start of the current second, and the number of requests admitted since.
    second: Mutex<(Instant, u32)>,
    refused: Family<[(&'static str, &'static str); 1], Counter>,
}

impl RequestLimits {
    pub fn new(registry: &mut Registry) -> Self {
        let refused = Family::default();
        registry.register("over_limit", "Requests refused for passing a limit", refused.clone());
        Self { bytes: Semaphore::new(MAX_BYTES_IN_FLIGHT), second: Mutex::new((Instant::now(), 0)), refused }
    }

    /// A body of unknown length counts as the largest.
    fn admit(&self, length: Option<u64>, now: Instant) -> Result<SemaphorePermit<'_>, LimitExceeded> {
        let length = u32::try_from(length.unwrap_or(MAX_BODY_BYTES.into())).ok();
        let length = length.filter(|length| *length <= MAX_BODY_BYTES).ok_or(LimitExceeded::Size)?;
        let mut second = self.second.lock().unwrap();
        if now >= second.0 + Duration::from_secs(1) {
            *second = (now, 0);
        }
        if second.1 == MAX_PER_SECOND {
            return Err(LimitExceeded::Rate);
        }
        second.1 += 1;
        self.bytes.try_acquire_many(length).map_err(|_| LimitExceeded::Rate)
    }
}

pub async fn enforce(State(limits): State<Arc<RequestLimits>>, request: Request, next: Next) -> Response {
    let (limit, refusal) = match limits.admit(request.body().size_hint().exact(), Instant::now()) {
        Ok(_permit) => match timeout(REQUEST_TIMEOUT, next.run(request)).await {
            Ok(response) => return response,
            Err(_) => ("time", (StatusCode::REQUEST_TIMEOUT, "the request took too long: try again").into_response()),
        },
        Err(LimitExceeded::Size) => {
            let message = format!("the request is larger than {} MiB: make the pod smaller", MAX_BODY_BYTES >> 20);
            ("size", (StatusCode::PAYLOAD_TOO_LARGE, message).into_response())
        }
        Err(LimitExceeded::Rate) => {
            let message = "too many requests at once: try again in a second";
            ("rate", (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, "1")], message).into_response())
        }
    };
    limits.refused.get_or_create(&[("limit", limit)]).inc();
    refusal
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_is_counted_anew_each_second() {
        let (limits, now) = (RequestLimits::new(&mut Registry::default()), Instant::now());
        let admit = (0..3000).filter(|_| limits.admit(Some(1), now).is_ok()).count();
        assert_eq!(admit, 2000);
        assert!(limits.admit(Some(1), now + Duration::from_secs(1)).is_ok());
    }

    #[test]
    fn large_bodies_are_limited_singly_and_together() {
        let (limits, now) = (RequestLimits::new(&mut Registry::default()), Instant::now());
        for length in [(4 << 20) + 1, u64::MAX] {
            assert_eq!(limits.admit(Some(length), now).unwrap_err(), LimitExceeded::Size);
        }
        let held: Vec<_> = (0..8).map(|_| limits.admit(None, now).unwrap()).collect();
        assert_eq!(limits.admit(Some(1), now).unwrap_err(), LimitExceeded::Rate);
        drop(held);
        assert!(limits.admit(Some(4 << 20), now).is_ok());
    }
}
