//! Creates the task's container: pulls its image if it has one, and makes its temporary folder.

use std::path::Path;

use super::final_status::LaunchFailure;
use crate::{
    containerizer::{self, Container, scratch::Scratch},
    image::{self, ImagePull, PinnedImage},
    spool::{self, ExecutorConfig},
};

pub type LaunchResult = Result<Launched, LaunchFailure>;

pub struct Launched {
    pub container: Container,
    /// The image and the task's writable layer. Both stay in the cache until this is dropped.
    pub image_root: Option<(PinnedImage, image::Scratch)>,
    pub scratch: Option<Scratch>,
}

/// `None` if the image must be pulled first.
pub fn without_pull(config: &mut ExecutorConfig) -> Option<LaunchResult> {
    let image = match &config.image {
        Some(pull) => Some(pull.find_cached()?),
        None => None,
    };
    Some(start_container(config, image))
}

/// Must be called while this process has one thread.
pub fn start_container(config: &mut ExecutorConfig, image: Option<PinnedImage>) -> LaunchResult {
    let mut image_root = None;
    if let Some((pull, image)) = config.image.as_mut().zip(image) {
        pull.image.login = None;
        let scratch = pull.config.cache.scratch().map_err(|error| {
            LaunchFailure::of_host(format!("cannot make room for the task's files: {error}"))
        })?;
        containerizer::use_image(
            &mut config.plan,
            &image.defaults,
            pull.image.entrypoint.as_ref(),
            image.layers.clone(),
            scratch.path.clone(),
        );
        image_root = Some((image, scratch));
    }
    let scratch = config.plan.scratch.as_ref().map(|path| {
        Scratch::create(path, &config.plan.process.user).map_err(|error| {
            let help = "help: free some space there, or give the agent another --scratch-dir";
            LaunchFailure::of_host(format!("cannot make {}: {error}\n  {help}", path.display()))
        })
    });
    let scratch = scratch.transpose()?;
    match containerizer::launch(&mut config.plan) {
        Ok(container) => Ok(Launched { container, image_root, scratch }),
        Err(error) => {
            scratch.and_then(Scratch::remove_if_empty);
            let is_hosts_fault = error.is_hosts_fault();
            Err(LaunchFailure { message: error.to_string(), exit_code: None, is_hosts_fault })
        }
    }
}

/// Dropping the future kills the process that pulls.
pub async fn pull_image(pull: &ImagePull, dir: &Path) -> Result<PinnedImage, String> {
    let progress = dir.join(spool::PROGRESS);
    // The pull does not depend on its progress being shown.
    let pulled = pull.pull(|now| _ = std::fs::write(&progress, &now.text)).await;
    std::fs::remove_file(progress).ok();
    pulled
}
