//! From a brief to a container, by way of an image if there is one.

use std::{io, path::Path};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::Command,
    time::timeout,
};

use crate::{
    accounts,
    containerizer::{self, Container},
    image::{
        Held, Scratch,
        puller::{Errand, Step},
    },
    model::{User, units::format_duration},
    spool::{self, Brief},
};

/// Stays in the cache for as long as this is kept.
pub type Rooted = (Held, Scratch);
pub type Started = Result<(Container, Option<Rooted>), String>;

/// `None` if the image must be pulled first.
pub fn at_once(brief: &mut Brief) -> Option<Started> {
    if let Err(error) = settle_user(brief) {
        return Some(Err(error));
    }
    let held = match &brief.image {
        Some(errand) => Some(errand.without_pulling()?),
        None => None,
    };
    Some(launch(brief, held))
}

fn settle_user(brief: &mut Brief) -> Result<(), String> {
    let user = &mut brief.plan.process.user;
    if brief.checks_user {
        // A group's number may mean another group here, so only this host's own are given.
        let own =
            accounts::find(&user.name, Some(user.uid)).map_err(|e| format!("this host {e}"))?;
        *user =
            User { gid: if own.groups.contains(&user.gid) { user.gid } else { own.gid }, ..own };
    }
    brief.image.iter_mut().for_each(|errand| errand.user = user.clone());
    Ok(())
}

/// Must be called while this process has one thread.
pub fn launch(brief: &mut Brief, held: Option<Held>) -> Started {
    let mut rooted = None;
    if let Some((errand, held)) = brief.image.as_mut().zip(held) {
        errand.image.login = None;
        let scratch = errand
            .config
            .cache
            .scratch()
            .map_err(|error| format!("cannot make room for the task's files: {error}"))?;
        let (entrypoint, layers) = (errand.image.entrypoint.as_ref(), held.layers.clone());
        containerizer::use_image(
            &mut brief.plan,
            &held.defaults,
            entrypoint,
            layers,
            scratch.path.clone(),
        );
        rooted = Some((held, scratch));
    }
    let container = containerizer::launch(&brief.plan).map_err(|error| error.to_string())?;
    Ok((container, rooted))
}

/// The puller is killed if this is dropped.
pub async fn pull(errand: &Errand, dir: &Path) -> Result<Held, String> {
    let progress = dir.join(spool::PROGRESS);
    let patience = errand.config.pull_timeout;
    let pulled = match timeout(patience, ask_puller(errand, &progress)).await {
        Ok(answer) => answer.unwrap_or_else(|error| Err(error.to_string())),
        Err(_) => Err(format!(
            "it takes more than {}\n  help: try again, which keeps the layers that are whole, or raise the agent's --pull-timeout",
            format_duration(patience)
        )),
    };
    std::fs::remove_file(progress).ok();
    pulled.map_err(|why| format!("cannot pull {}: {why}", errand.image.source))
}

async fn ask_puller(errand: &Errand, progress: &Path) -> io::Result<Result<Held, String>> {
    let died = || io::Error::other("the process that pulls it has died");
    let mut puller = Command::from(errand.command()).kill_on_drop(true).spawn()?;
    let (mut input, output) = puller.stdin.take().zip(puller.stdout.take()).ok_or_else(died)?;
    input.write_all(format!("{}\n", serde_json::to_string(errand)?).as_bytes()).await?;
    let mut lines = BufReader::new(output).lines();
    loop {
        match errand.hear(serde_json::from_str(&lines.next_line().await?.ok_or_else(died)?)?) {
            // It is only for show.
            Step::Progress(text) => drop(std::fs::write(progress, text)),
            Step::Done(result) => return puller.kill().await.map(|()| result),
        }
    }
}
