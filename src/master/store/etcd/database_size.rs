//! How full etcd is. With access control on, some versions tell that only to their root role, but
//! the same figure is among the metrics that every client may read.

use std::{future::poll_fn, pin::Pin};

use hyper::body::Body as _;
use tonic::{Response, body::Body, transport::Channel};
use tower::ServiceExt;

use super::{
    Etcd, EtcdError,
    pb::{Nothing, maintenance_client::MaintenanceClient},
};

pub const UNKNOWN: &str = "etcd does not say how full it is, so new jobs are not refused before it \
    fills\n  help: let its client port serve /metrics, or watch its size yourself";

const METRIC: &str = "etcd_mvcc_db_total_size_in_use_in_bytes ";
/// etcd's are about 200 KiB.
const MAX_METRICS_BYTES: usize = 8 << 20;

/// `None` if etcd will not say.
pub async fn used_bytes(etcd: &Etcd) -> Result<Option<u64>, EtcdError> {
    let ask = |channel| async { MaintenanceClient::new(channel).status(Nothing {}).await };
    match etcd.call(ask).await {
        Ok(status) => Ok(Some(status.bytes_in_use.unsigned_abs())),
        Err(EtcdError::Denied(_)) => {
            let scrape = |channel| async { Ok(Response::new(from_metrics(channel).await)) };
            // A master can lead without the figure.
            Ok(etcd.call(scrape).await.unwrap_or(None))
        }
        Err(error) => Err(error),
    }
}

async fn from_metrics(channel: Channel) -> Option<u64> {
    let request = hyper::Request::get("/metrics").body(Body::empty()).ok()?;
    let mut body = channel.oneshot(request).await.ok()?.into_body();
    let mut text = Vec::new();
    while let Some(frame) = poll_fn(|context| Pin::new(&mut body).poll_frame(context)).await {
        text.extend(frame.ok()?.into_data().unwrap_or_default());
        if text.len() > MAX_METRICS_BYTES {
            return None;
        }
    }
    let value = str::from_utf8(&text).ok()?.lines().find_map(|line| line.strip_prefix(METRIC))?;
    // Such as `2.4576e+06`.
    value.parse::<f64>().ok().map(|bytes| bytes as u64)
}
