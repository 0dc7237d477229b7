//! The flags that say which files a task sees.

use std::{
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    path::{Path, absolute},
};

use anyhow::{Result, bail, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};

use super::registry_login;
use crate::model::{Image, ImageSource, OsText, Volume, units::parse_bytes};

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Files")]
pub struct RootFlags {
    /// Run in this image, such as pytorch/pytorch, oci:DIR[:TAG], oci-archive:FILE[:TAG] or
    /// docker-archive:FILE[:NAME:TAG] [default: the host's files]
    #[arg(long, value_name = "REF", value_parser = image)]
    pub image: Option<ImageSource>,
    /// Show the host's SRC at DST, with your own rights; may be repeated
    #[arg(short, long, value_name = "SRC:DST[:ro]", value_parser = OsStringValueParser::new().try_map(volume))]
    pub volume: Vec<Volume>,
    /// The size of /dev/shm [default: --mem, or half the host's memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    pub shm_size: Option<u64>,
    /// Replace the image's entrypoint; '' for none
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<OsString>,
    /// Ask the registry what the tag means now, even if the host has the image
    #[arg(long)]
    pull: bool,
}

impl RootFlags {
    /// Takes from `other` what these leave open.
    pub fn or(self, mut other: Self) -> Self {
        other.volume.retain(|theirs| self.volume.iter().all(|own| own.target != theirs.target));
        Self {
            image: self.image.or(other.image),
            volume: [other.volume, self.volume].concat(),
            shm_size: self.shm_size.or(other.shm_size),
            entrypoint: self.entrypoint.or(other.entrypoint),
            pull: self.pull || other.pull,
        }
    }

    pub fn has_image_flags_in_vain(&self) -> bool {
        self.image.is_none() && (self.pull || self.entrypoint.is_some())
    }

    /// With the caller's credentials for it.
    pub fn image(&self) -> Option<Image> {
        let source = self.image.clone()?;
        let login = match &source {
            ImageSource::Registry { host, repository, .. } => {
                registry_login::find(host, repository)
            }
            ImageSource::Layout { .. } => None,
        };
        let entrypoint = self.entrypoint.clone().map(|text| OsText(text.into_vec()));
        Some(Image { source, login, entrypoint, pulls_anew: self.pull })
    }

    /// The last part of the image's name.
    pub fn image_name(&self) -> Option<OsString> {
        let path = match self.image.as_ref()? {
            ImageSource::Registry { repository, .. } => Path::new(repository),
            ImageSource::Layout { dir, .. } => dir,
        };
        path.file_name().map(Into::into)
    }
}

fn image(text: &str) -> Result<ImageSource> {
    let mut source = text.trim().parse()?;
    if let ImageSource::Layout { dir, .. } = &mut source {
        *dir = absolute(&dir)?;
    }
    ensure!(
        source.to_string().parse().as_ref() == Ok(&source),
        "the path of a layout or an archive must be UTF-8, with no `:` in it"
    );
    Ok(source)
}

fn volume(text: OsString) -> Result<Volume> {
    let text = text.into_vec();
    let parts: Vec<&[u8]> = text.split(|&byte| byte == b':').collect();
    let (source, target, is_read_only) = match parts[..] {
        [source, target] => (source, target, false),
        [source, target, mode] if mode.eq_ignore_ascii_case(b"rw") => (source, target, false),
        [source, target, mode] if mode.eq_ignore_ascii_case(b"ro") => (source, target, true),
        _ => bail!("expected SRC:DST or SRC:DST:ro, such as ./data:/data:ro"),
    };
    ensure!(target.starts_with(b"/"), "DST must be an absolute path");
    ensure!(!source.is_empty(), "SRC is empty");
    let source = OsText(absolute(OsString::from_vec(source.into()))?.into_os_string().into_vec());
    Ok(Volume { source, target: OsText(target.into()), is_read_only })
}
