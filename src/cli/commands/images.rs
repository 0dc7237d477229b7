//! `berth images`: lists or prunes the images in each agent's cache.

use anyhow::Result;
use serde::Serialize;

use crate::{
    cli::{
        client::{MasterFlag, collect},
        output::{
            json::Time,
            print::{local_time, print_json, print_line, print_table, say},
        },
    },
    rpc::pb,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Only on this agent
    #[arg(long, value_name = "AGENT", global = true)]
    on: Option<String>,
    /// Print an array of objects
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    master: MasterFlag,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Remove every layer that no task uses
    Prune,
}

#[derive(Serialize)]
struct Image {
    agent: String,
    image: String,
    digest: String,
    user: String,
    size_mib: u64,
    used: Time,
    in_use: bool,
}

pub async fn run(Args { action, on, json, master }: Args) -> Result<u8> {
    let mut client = master.connect().await?;
    let request = pb::ImagesRequest { agent: on.unwrap_or_default() };
    let mut caches = match action {
        Some(Action::Prune) => collect(client.prune_images(request).await).await?,
        None => collect(client.list_images(request).await).await?,
    };
    caches.sort_by(|a, b| a.agent.cmp(&b.agent));
    let (failed, caches): (Vec<_>, Vec<_>) =
        caches.into_iter().partition(|cache| !cache.error.is_empty());
    for cache in &failed {
        say(format_args!("error: {}: {}", cache.agent, cache.error));
    }
    let images: Vec<Image> = caches
        .iter()
        .flat_map(|cache| cache.images.iter().map(|image| describe(&cache.agent, image)))
        .collect();
    if json {
        print_json(&images)?;
    } else if action.is_some() {
        for pb::ImageCache { agent, freed_bytes, bytes, .. } in &caches {
            print_line(format_args!(
                "{agent}: freed {}M, and {}M are in use",
                mib(*freed_bytes),
                mib(*bytes)
            ))?;
        }
    } else {
        print_table(
            ["AGENT", "IMAGE", "DIGEST", "USER", "SIZE", "LAST USED"],
            images.into_iter().map(row),
        )?;
    }
    Ok((!failed.is_empty()).into())
}

fn mib(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}

fn describe(agent: &str, image: &pb::CachedImage) -> Image {
    Image {
        agent: agent.to_owned(),
        image: image.reference.clone(),
        digest: image.digest.clone(),
        user: image.user.as_ref().map(|user| user.name.clone()).unwrap_or_default(),
        size_mib: mib(image.bytes),
        used: Time::new(image.used_ms),
        in_use: image.in_use,
    }
}

fn row(image: Image) -> [String; 6] {
    let digest = image.digest.trim_start_matches("sha256:").chars().take(12).collect();
    let used = if image.in_use { "in use".to_owned() } else { local_time(image.used.0) };
    [image.agent, image.image, digest, image.user, format!("{}M", image.size_mib), used]
}
