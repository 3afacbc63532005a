//! The TLS listener. It looks up the current certificate at each handshake, and stops without cutting a request off.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    http::{HeaderValue, header::CONNECTION},
    middleware::map_response,
    response::Response,
};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustls::ServerConfig;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch::Receiver},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tracing::{debug, warn};

const MAX_CONNECTIONS: usize = 1000;
const MAX_HEADER_BYTES: usize = 32 << 10;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than the API server's 90 seconds, so that we never close a connection just as it is reused.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

pub struct TlsServer {
    pub listener: TcpListener,
    pub certificate: Receiver<Option<Arc<ServerConfig>>>,
    /// Once true, each answer closes its connection, which sends the caller to another replica.
    pub draining: Receiver<bool>,
}

impl TlsServer {
    pub async fn serve(self, routes: Router) {
        let draining = self.draining;
        let routes = routes.layer(map_response(move |mut response: Response| {
            if *draining.borrow() {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            async { response }
        }));
        let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let stream = match self.listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let (tls, routes) = (self.certificate.borrow().clone(), routes.clone());
            let (Some(tls), Ok(permit)) = (tls, connections.clone().try_acquire_owned()) else { continue };
            tokio::spawn(async move {
                if let Err(error) = serve_connection(stream, tls, routes).await {
                    debug!(%error, "a connection broke");
                }
                drop(permit);
            });
        }
    }
}

async fn serve_connection(stream: TcpStream, tls: Arc<ServerConfig>, routes: Router) -> anyhow::Result<()> {
    stream.set_nodelay(true)?;
    let stream = timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(tls).accept(stream)).await??;
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(MAX_HEADER_BYTES);
    Ok(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes)).await?)
}
