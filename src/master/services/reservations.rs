//! The calls that make, list and delete reservations.

use tonic::{Code, Request, Response, Status};

use super::{Answer, Master};
use crate::{
    master::{
        access::lookup_failure,
        cluster::{Cluster, ReservationError, WantedRoom},
        engine::Core,
    },
    model::{AuditKind, GPUS, Reservation, Time, is_identifier, natural_order, printable},
    os::accounts,
    rpc::pb,
};

/// Of users and queues together.
const MAX_NAMES: usize = 200;

pub async fn create(master: &Master, request: Request<pb::Reservation>) -> Answer<pb::Reservation> {
    let by = master.top_admin(&request).await?;
    let request = request.into_inner();
    let room = match (request.agents.is_empty(), request.gpus) {
        (false, 0) => WantedRoom::Agents(request.agents.into_iter().collect()),
        (true, 1..) => WantedRoom::Gpus(request.gpus.into()),
        _ => {
            return Err(Status::invalid_argument(
                "a reservation has either agents or a number of GPUs",
            ));
        }
    };
    if !is_identifier(&request.name) {
        let name = printable(&request.name);
        return Err(Status::invalid_argument(format!(
            "`{name}` is not made of letters, digits, `.`, `-` and `_`"
        )));
    } else if request.users.len() + request.queues.len() > MAX_NAMES {
        return Err(Status::invalid_argument(format!(
            "a reservation may name {MAX_NAMES} users and queues"
        )));
    }
    for user in request.users.iter().filter(|user| user.parse::<u32>().is_err()) {
        accounts::resolver()
            .find(user, None)
            .await
            .map_err(|error| lookup_failure(&error, Code::NotFound))?;
    }
    let reservation = Reservation {
        name: request.name.clone(),
        from: Time(request.from_ms),
        until: Time(request.until_ms),
        room: Default::default(),
        users: request.users.into_iter().collect(),
        queues: request.queues.into_iter().collect(),
        evicts: request.evicts,
    };
    let reserve = move |Core { cluster, .. }: &mut Core| {
        cluster.reserve(reservation, room)?;
        let stored = cluster.reservations().find(|stored| stored.name == request.name);
        let view = stored.map(|stored| view(cluster, stored)).unwrap_or_default();
        let detail = format!("{} GPUs on {}", view.gpus, view.agents.join(","));
        cluster.audit(&by, AuditKind::Reservation, &request.name, "create", &detail);
        Ok(Response::new(view))
    };
    master.engine.change(reserve).await
}

pub async fn delete(
    master: &Master,
    request: Request<pb::DeleteReservationRequest>,
) -> Answer<pb::DeleteReservationResponse> {
    let by = master.top_admin(&request).await?;
    let name = request.into_inner().name;
    let delete = move |Core { cluster, .. }: &mut Core| {
        cluster.delete_reservation(&name)?;
        cluster.audit(&by, AuditKind::Reservation, &name, "delete", "");
        Ok(Response::new(pb::DeleteReservationResponse {}))
    };
    master.engine.change(delete).await
}

/// The earliest first.
pub fn list(cluster: &Cluster) -> Vec<pb::Reservation> {
    let mut all: Vec<_> = cluster.reservations().map(|stored| view(cluster, stored)).collect();
    all.sort_by_key(|reservation| reservation.from_ms);
    all
}

fn view(cluster: &Cluster, reservation: &Reservation) -> pb::Reservation {
    let Reservation { name, from, until, room, users, queues, evicts } = reservation;
    let mut agents: Vec<String> = room.keys().cloned().collect();
    agents.sort_by_cached_key(|name| natural_order(name));
    let amounts = room.iter().filter_map(|(agent, part)| {
        part.clone().or_else(|| Some(cluster.agent(agent)?.record.info.resources.total()))
    });
    pb::Reservation {
        name: name.clone(),
        from_ms: from.0,
        until_ms: until.0,
        agents,
        gpus: amounts.map(|amounts| amounts.get(GPUS).floor() as u32).sum(),
        users: users.iter().cloned().collect(),
        queues: queues.iter().cloned().collect(),
        evicts: *evicts,
        jobs_in_the_way: cluster.jobs_in_the_way(name).into_iter().collect(),
    }
}

impl From<ReservationError> for Status {
    fn from(error: ReservationError) -> Self {
        let code = if matches!(error, ReservationError::Exists(_)) {
            Code::AlreadyExists
        } else {
            Code::FailedPrecondition
        };
        Self::new(code, error.to_string())
    }
}
