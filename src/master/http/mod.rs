//! The server behind `--http`: web pages, Prometheus metrics and a health check. It is read-only,
//! and shows only what any user may see.

mod hosts;
mod job_list;
mod job_page;
mod layout;
mod metrics;
mod overview;
mod query;
mod week_chart;

use std::{convert::Infallible, sync::Arc, time::Duration};

use hyper::{
    Method, Request, Response, StatusCode, Uri, body::Incoming, header, server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpListener,
    sync::{Semaphore, watch},
};
use tokio_stream::{StreamExt, wrappers::TcpListenerStream};
use tonic::{Code, Status};

use self::query::Query;
use super::leader_state::{LeaderState, Role, Standby};
use crate::rpc::transport;

/// Each connection serves one request. Further ones wait in the listener's backlog.
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 16 << 10;

const HTML: &str = "text/html; charset=utf-8";
const TEXT: &str = "text/plain; charset=utf-8";

pub async fn run(listener: TcpListener, state: watch::Receiver<LeaderState>) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut streams = Box::pin(transport::accepted(TcpListenerStream::new(listener)));
    while let Ok(permit) = permits.clone().acquire_owned().await
        && let Some(stream) = streams.next().await
    {
        let state = state.clone();
        let service = service_fn(move |request| respond(request, state.borrow().role.clone()));
        tokio::spawn(async move {
            let connection = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(MAX_REQUEST_BYTES)
                .serve_connection(TokioIo::new(stream), service);
            tokio::time::timeout(CONNECTION_TIMEOUT, connection).await.ok();
            drop(permit);
        });
    }
}

async fn respond(request: Request<Incoming>, role: Role) -> Result<Response<String>, Infallible> {
    let result = match *request.method() {
        Method::GET | Method::HEAD => route(request.uri(), role).await,
        _ => Err(Status::unimplemented("this page is read-only")),
    };
    let (status, (content_type, body)) = match result {
        Ok(found) => (StatusCode::OK, found),
        Err(error) if error.code() == Code::NotFound => {
            let content = maud::html! { h2 { "Not found" } p { "Sorry, " (error.message()) "." } };
            (StatusCode::NOT_FOUND, (HTML, layout::page("Not found - Berth", content)))
        }
        Err(error) => {
            let status = match error.code() {
                Code::InvalidArgument => StatusCode::BAD_REQUEST,
                Code::Unimplemented => StatusCode::METHOD_NOT_ALLOWED,
                _ => StatusCode::SERVICE_UNAVAILABLE,
            };
            (status, (TEXT, format!("{}\n", error.message())))
        }
    };
    let response = Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, content_type)
        .header(header::CACHE_CONTROL, "no-store")
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(header::CONTENT_SECURITY_POLICY, "default-src 'self'; img-src data:");
    Ok(response.body(body).unwrap_or_default())
}

/// Returns the content type and the body.
async fn route(uri: &Uri, role: Role) -> Result<(&'static str, String), Status> {
    let (path, query) = (uri.path(), Query::parse(uri.query().unwrap_or_default()));
    let job = path.strip_prefix("/job-").and_then(|id| id.parse().ok());
    Ok(match (path, job, role) {
        ("/page.css", ..) => ("text/css", include_str!("page.css").into()),
        ("/page.js", ..) => ("text/javascript", include_str!("page.js").into()),
        ("/healthz", _, Role::Leading(leader)) => {
            (TEXT, leader.master.engine.call(|_| Ok("ok\n".into())).await?)
        }
        ("/healthz", _, Role::Standby(standby @ Standby::EtcdUnavailable(_))) => {
            return Err(Status::unavailable(standby.to_string()));
        }
        ("/healthz", _, Role::Standby(standby)) => (TEXT, format!("ok: {standby}\n")),
        ("/metrics", _, role) => (prometheus::TEXT_FORMAT, metrics::render(role).await?),
        ("/", _, Role::Leading(leader)) => (HTML, overview::render(&leader.master, query?).await?),
        (_, Some(job), Role::Leading(leader)) => {
            (HTML, job_page::render(&leader.master, job, &query?).await?)
        }
        ("/", _, Role::Standby(standby)) | (_, Some(_), Role::Standby(standby)) => (
            HTML,
            layout::page(
                "Berth",
                maud::html! { p { "This master does not lead: " (standby) "." } },
            ),
        ),
        _ => return Err(Status::not_found("there is no such page")),
    })
}
