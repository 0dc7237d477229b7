//! `berth token`.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::{
    cli::{
        client::{MasterFlag, answer, collect},
        output::{
            json,
            print::{cell, local_time, print_json, print_line, print_table},
        },
    },
    model::units::parse_duration,
    rpc::{
        Token,
        pb::{self, identity_service_client::IdentityServiceClient, revoke_request::Which},
    },
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    master: MasterFlag,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print a token for `berth agent --join`, or with --user for `berth login`
    Create {
        /// The user whom it logs in: yourself, or for root anyone whom the master's host knows
        #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        user: Option<String>,
        /// How long it can be used
        #[arg(long, value_name = "DUR", default_value = "1h", value_parser = parse_duration)]
        lifetime: Duration,
        /// How many times it can be used
        #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..))]
        uses: u32,
    },
    /// List the tokens that can still be used, and the certificates in force; for a user, their own
    List {
        /// Print an array of them
        #[arg(long)]
        json: bool,
    },
    /// End a token or a login, or all of a user's, at once; their jobs run on
    #[group(required = true, multiple = false)]
    Revoke {
        /// As `berth token list` shows it, or the token itself
        id: Option<String>,
        /// All of this user's
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
    },
}

pub async fn run(Args { action, master }: Args) -> Result<u8> {
    let mut client = IdentityServiceClient::new(master.channel().await?);
    match action {
        Action::Create { user, lifetime, uses } => {
            let request = pb::CreateTokenRequest {
                user: user.unwrap_or_default(),
                lifetime_ms: Some(lifetime.as_millis() as u64),
                uses,
            };
            print_line(answer(client.create_token(request).await)?.token)?;
        }
        Action::List { json } => {
            let grants = collect(client.list_grants(pb::ListGrantsRequest {}).await).await?;
            let grants: Vec<json::Grant> = grants.into_iter().map(Into::into).collect();
            match json {
                true => print_json(&grants)?,
                false => print_table(
                    ["ID", "KIND", "USER", "AGENT", "CREATED", "EXPIRES"],
                    grants.into_iter().map(row),
                )?,
            }
        }
        Action::Revoke { id, user } => {
            // A whole token stands for its id.
            let id = id.map(|text| text.parse().map_or(text, |token: Token| token.id()));
            let request = pb::RevokeRequest { which: id.map(Which::Id).or(user.map(Which::User)) };
            ensure!(
                answer(client.revoke(request).await)?.count > 0,
                "there is no such token or login\n  help: see `berth token list`; an agent is ended by `berth agents remove`"
            );
        }
    }
    Ok(0)
}

fn row(grant: json::Grant) -> [String; 6] {
    let created = local_time(grant.created.0);
    let expires = cell(grant.expires.map(|time| local_time(time.0)));
    [grant.id, grant.kind.to_owned(), cell(grant.user), cell(grant.agent), created, expires]
}
