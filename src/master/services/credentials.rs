//! The gRPC service that hands out tokens and certificates.

use std::{sync::Arc, time::Duration};

use tokio_stream::StreamExt;
use tonic::{Code, Request, Response, Status};

use super::{Answer, Master, own_credentials, views};
use crate::{
    master::{
        access::{Caller, Identity, lookup_failure},
        certificate_authority::{Authority, SigningRequest},
        cluster::{Account, Holder, Revocation},
        engine::Core,
    },
    model::{AgentInfo, AuditKind, Now, ROOT_QUEUE, Refusal, is_identifier},
    os::accounts,
    rpc::{
        Token, WireError, decode_duration, non_empty,
        pb::{self, identity_service_server::IdentityService, revoke_request::Which},
        transport::Replies,
    },
};

const DEFAULT_TOKEN_LIFETIME: Duration = Duration::from_secs(3600);

#[tonic::async_trait]
impl IdentityService for Master {
    type ListGrantsStream = Replies<pb::Grant>;

    async fn join(&self, request: Request<pb::JoinRequest>) -> Answer<pb::Certificate> {
        let pb::JoinRequest { token, request, agent_name, agent_id } = request.into_inner();
        let token_id = token.parse::<Token>().map_err(invalid)?.id();
        let signing_request = SigningRequest::parse(request).map_err(invalid)?;
        let agent = non_empty(agent_name).map(|name| (name, agent_id));
        if agent
            .as_ref()
            .is_some_and(|(name, id)| !AgentInfo::is_valid_name(name) || !is_identifier(id))
        {
            return Err(invalid("an agent's name and id are letters, digits, `.`, `-` and `_`"));
        }
        let key = signing_request.key_id();
        let lifetime = self.certificate_lifetime;
        let join = move |core: &mut Core| {
            let joined = core.cluster.join(&token_id, &key, agent);
            let holder = joined.map_err(|e| Status::permission_denied(e.to_string()))?;
            core.cluster.extend_credential(&key, lifetime).ok_or_else(expired)?;
            core.cluster.audit(holder.name(), AuditKind::Token, &token_id, "use", "");
            Ok(holder)
        };
        let holder = self.engine.change(join).await?;
        tracing::info!("{} has joined", holder.name());
        self.certify(&signing_request, &holder)
    }

    async fn renew(&self, request: Request<pb::RenewRequest>) -> Answer<pb::Certificate> {
        let caller = Caller::of(&request)?;
        let signing_request =
            SigningRequest::parse(request.into_inner().request).map_err(invalid)?;
        match caller.identity {
            Identity::Certified { key, holder } if key == signing_request.key_id() => {
                let lifetime = self.certificate_lifetime;
                self.engine
                    .change(move |core| {
                        core.cluster.extend_credential(&key, lifetime).ok_or_else(expired)
                    })
                    .await?;
                self.certify(&signing_request, &holder)
            }
            _ => Err(invalid("a certificate is renewed only for its own key")),
        }
    }

    async fn create_token(
        &self,
        request: Request<pb::CreateTokenRequest>,
    ) -> Answer<pb::CreateTokenResponse> {
        let caller = Caller::of(&request)?;
        let pb::CreateTokenRequest { user, lifetime_ms, uses } = request.into_inner();
        let lifetime = lifetime_ms.map_or(DEFAULT_TOKEN_LIFETIME, decode_duration);
        let uses = uses.max(1);
        let restricted_to = own_credentials::restriction(&caller).await?;
        if let Some(own) = &restricted_to {
            own_credentials::check_request(&caller, own, &user, lifetime)?;
            let user = caller.clone().into_user().await?;
            if self.queue_file.queues().denial(&user, ROOT_QUEUE).is_some() {
                return Err(
                    Refusal::Denied { user: user.name, queue: ROOT_QUEUE.to_owned() }.into()
                );
            }
        }
        let token = Token::new(self.authority()?.pin);
        let own_uid = restricted_to.as_ref().map(|own| own.uid);
        let user = match non_empty(user) {
            Some(name) => accounts::resolver().find(&name, own_uid).await.map(Some),
            None => Ok(None),
        };
        let user = user.map_err(|error| lookup_failure(&error, Code::NotFound))?;
        let account = user.map(|user| Account { name: user.name, uid: user.uid });
        let by = caller.name().await?;
        let detail =
            format!("for {}", account.as_ref().map_or("an agent", |account| &account.name));
        let invite = move |core: &mut Core| {
            if let Some(own) = &restricted_to {
                own_credentials::check_count(&core.cluster, own, uses)?;
                core.cluster.remove_spent_tokens_of(own);
            }
            core.cluster.remove_expired_credentials(core.expiry_clock.read(Now::read()));
            core.cluster.add_token(token.id(), account, lifetime, uses);
            core.cluster.audit(&by, AuditKind::Token, &token.id(), "create", &detail);
            Ok(Response::new(pb::CreateTokenResponse { token: token.to_string() }))
        };
        self.engine.change(invite).await
    }

    async fn list_grants(
        &self,
        request: Request<pb::ListGrantsRequest>,
    ) -> Answer<Self::ListGrantsStream> {
        let restricted_to = own_credentials::restriction(&Caller::of(&request)?).await?;
        let mut grants = self.engine.call(|core| Ok(views::grants(&core.cluster))).await?;
        grants.retain(|grant| restricted_to.as_ref().is_none_or(|own| own.name == grant.user));
        Ok(Response::new(Box::pin(tokio_stream::iter(grants).map(Ok))))
    }

    async fn revoke(&self, request: Request<pb::RevokeRequest>) -> Answer<pb::RevokeResponse> {
        let caller = Caller::of(&request)?;
        let (by, restricted_to) =
            (caller.name().await?, own_credentials::restriction(&caller).await?);
        let which = match request.into_inner().which.ok_or(WireError::Missing("which"))? {
            Which::Id(id) => Revocation::Id(id),
            Which::User(name) => Revocation::User(name),
        };
        let revoke = move |core: &mut Core| {
            if let Some(own) = &restricted_to {
                own_credentials::check_revocation(&core.cluster, own, &which)?;
            }
            let count = core.cluster.revoke(&which);
            let (Revocation::Id(subject) | Revocation::User(subject)) = &which;
            if count > 0 {
                core.cluster.audit(
                    &by,
                    AuditKind::Token,
                    subject,
                    "revoke",
                    &format!("{count} in all"),
                );
            }
            Ok(count)
        };
        let count = self.engine.change(revoke).await?;
        Ok(Response::new(pb::RevokeResponse { count: count as u32 }))
    }
}

impl Master {
    fn authority(&self) -> Result<&Arc<Authority>, Status> {
        let message = "this master takes no other hosts\n  help: start it with --listen HOST:PORT";
        self.authority.as_ref().ok_or_else(|| Status::failed_precondition(message))
    }

    fn certify(
        &self,
        signing_request: &SigningRequest,
        holder: &Holder,
    ) -> Answer<pb::Certificate> {
        let pem =
            self.authority()?.certify(signing_request, holder.name(), self.certificate_lifetime)?;
        Ok(Response::new(pb::Certificate { pem, holder: holder.name().to_owned() }))
    }
}

fn invalid(problem: impl ToString) -> Status {
    Status::invalid_argument(problem.to_string())
}

fn expired() -> Status {
    Status::permission_denied("the certificate has expired\n  help: get a new token")
}
