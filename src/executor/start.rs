//! From a brief to a container, by way of an image if there is one.

use std::path::Path;

use tokio::time::timeout;

use crate::{
    containerizer::{self, Container},
    image::{ImagePull, PinnedImage, Scratch},
    model::{User, units::format_duration},
    os::accounts,
    spool::{self, ExecutorConfig},
};

/// Stays in the cache for as long as this is kept.
pub type Rooted = (PinnedImage, Scratch);
pub type Started = Result<(Container, Option<Rooted>), String>;

/// `None` if the image must be pulled first.
pub fn at_once(brief: &mut ExecutorConfig) -> Option<Started> {
    if let Err(error) = settle_user(brief) {
        return Some(Err(error));
    }
    let held = match &brief.image {
        Some(errand) => Some(errand.without_pulling()?),
        None => None,
    };
    Some(launch(brief, held))
}

fn settle_user(brief: &mut ExecutorConfig) -> Result<(), String> {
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
pub fn launch(brief: &mut ExecutorConfig, held: Option<PinnedImage>) -> Started {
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
pub async fn pull(errand: &ImagePull, dir: &Path) -> Result<PinnedImage, String> {
    let progress = dir.join(spool::PROGRESS);
    let patience = errand.config.pull_timeout;
    let pulled = match timeout(patience, errand.pull(&progress)).await {
        Ok(answer) => answer.map_err(|error| error.to_string()),
        Err(_) => Err(format!(
            "it takes more than {}\n  help: try again, which keeps the layers that are whole, or raise the agent's --pull-timeout",
            format_duration(patience)
        )),
    };
    std::fs::remove_file(progress).ok();
    pulled.map_err(|why| format!("cannot pull {}: {why}", errand.image.source))
}
