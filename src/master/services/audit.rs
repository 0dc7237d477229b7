//! Reads the audit log for `berth audit`.

use tonic::Status;

use super::{Master, Sender};
use crate::{
    master::store::audit_key,
    model::{AuditEntry, Time},
    rpc::pb,
};

pub async fn send(
    master: &Master,
    since: Time,
    is_operator: bool,
    client: &Sender<pb::AuditEntry>,
) -> Result<(), Status> {
    let mut after = audit_key(since);
    loop {
        let page = master.read(move |store| store.audit_after(&after)).await?;
        let Some((last, _)) = page.last() else { return Ok(()) };
        after = last.clone();
        for (_, AuditEntry { time, by, kind, subject, action, detail }) in page {
            let view = pb::AuditEntry {
                time_ms: time.0,
                by,
                kind: kind.to_string(),
                subject,
                action,
                detail,
            };
            if (is_operator || kind.is_public()) && client.send(Ok(view)).await.is_err() {
                return Ok(());
            }
        }
    }
}
