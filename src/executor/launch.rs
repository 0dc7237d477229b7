//! Creates the task's container: looks up its user, and pulls its image if it has one.

use std::path::Path;

use tokio::time::timeout;

use crate::{
    containerizer::{self, Container},
    image::{ImagePull, PinnedImage, Scratch},
    model::{User, units::format_duration},
    os::accounts,
    spool::{self, ExecutorConfig},
};

/// An image and the task's writable layer. Both stay in the cache until this is dropped.
pub type ImageRoot = (PinnedImage, Scratch);
/// The error says why the launch failed.
pub type LaunchResult = Result<(Container, Option<ImageRoot>), String>;

/// `None` if the image must be pulled first.
pub fn without_pull(config: &mut ExecutorConfig) -> Option<LaunchResult> {
    if let Err(error) = resolve_user(config) {
        return Some(Err(error));
    }
    let image = match &config.image {
        Some(pull) => Some(pull.find_cached()?),
        None => None,
    };
    Some(start_container(config, image))
}

fn resolve_user(config: &mut ExecutorConfig) -> Result<(), String> {
    let user = &mut config.plan.process.user;
    if config.checks_user {
        // A gid from another host may mean another group here, so only this host's groups count.
        let local =
            accounts::find(&user.name, Some(user.uid)).map_err(|e| format!("this host {e}"))?;
        *user = User {
            gid: if local.groups.contains(&user.gid) { user.gid } else { local.gid },
            ..local
        };
    }
    if let Some(pull) = &mut config.image {
        pull.user = user.clone();
    }
    Ok(())
}

/// Must be called while this process has one thread.
pub fn start_container(config: &mut ExecutorConfig, image: Option<PinnedImage>) -> LaunchResult {
    let mut image_root = None;
    if let Some((pull, image)) = config.image.as_mut().zip(image) {
        pull.image.login = None;
        let scratch = pull
            .config
            .cache
            .scratch()
            .map_err(|error| format!("cannot make room for the task's files: {error}"))?;
        containerizer::use_image(
            &mut config.plan,
            &image.defaults,
            pull.image.entrypoint.as_ref(),
            image.layers.clone(),
            scratch.path.clone(),
        );
        image_root = Some((image, scratch));
    }
    let container = containerizer::launch(&config.plan).map_err(|error| error.to_string())?;
    Ok((container, image_root))
}

/// Dropping the future kills the process that pulls.
pub async fn pull_image(pull: &ImagePull, dir: &Path) -> Result<PinnedImage, String> {
    let progress = dir.join(spool::PROGRESS);
    let pull_timeout = pull.config.pull_timeout;
    let pulled = match timeout(pull_timeout, pull.pull(&progress)).await {
        Ok(answer) => answer.map_err(|error| error.to_string()),
        Err(_) => Err(format!(
            "it takes more than {}\n  help: try again, which keeps the layers that are whole, or raise the agent's --pull-timeout",
            format_duration(pull_timeout)
        )),
    };
    std::fs::remove_file(progress).ok();
    pulled.map_err(|why| format!("cannot pull {}: {why}", pull.image.source))
}
