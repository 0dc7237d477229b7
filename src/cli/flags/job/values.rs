//! Parsers for the values of job flags.

use std::{ffi::OsString, num::NonZeroU32, os::unix::ffi::OsStringExt, path::absolute};

use anyhow::{Context, Result, bail, ensure};

use crate::model::{ImageSource, JobId, OsText, Resources, Scalar, Volume, units::parse_size};

/// The amounts of `--resources`. Zeros are kept, because they override a job file's amounts.
pub type ResourceList = Vec<(String, Scalar)>;

pub fn gpus(text: &str) -> Result<Scalar> {
    let amount: Scalar = text.parse().ok().context("expected a whole number, such as 2")?;
    if amount.as_whole().is_none() {
        bail!("GPUs are granted whole; ask for part of one with --gpu-share or --mig");
    }
    Ok(amount)
}

pub fn share(text: &str) -> Result<Scalar> {
    let amount = positive(text)?;
    ensure!(amount < Scalar::ONE, "a share is less than 1; ask for whole GPUs with --gpus");
    Ok(amount)
}

pub fn count(text: &str) -> Result<NonZeroU32> {
    text.parse().ok().context("expected a whole number, of at least 1")
}

pub fn job_id(text: &str) -> Result<JobId> {
    text.trim().parse().ok().context("expected a job's id, such as 42")
}

pub fn positive(text: &str) -> Result<Scalar> {
    let amount: Scalar = text.parse()?;
    ensure!(amount > Scalar::ZERO, "it must be more than 0");
    Ok(amount)
}

pub fn memory(text: &str) -> Result<Scalar> {
    let size = parse_size(text)?;
    ensure!(size >= Scalar::ONE, "the least is 1M; leave the flag out for no limit");
    Ok(size)
}

pub fn resources(text: &str) -> Result<ResourceList> {
    let resources: Resources = text.parse()?;
    ensure!(
        resources.ports().next().is_none(),
        "a job can ask for scalars only; ask for `ports` with --ports"
    );
    if let Some((name, ..)) = resources.scalars().find(|(_, role, _)| role.queue().is_some()) {
        bail!("`{name}` has a role, which only an agent's resources can have");
    }
    Ok(resources.scalars().map(|(name, _, amount)| (name.to_owned(), amount)).collect())
}

pub fn variable(text: OsString) -> Result<OsText> {
    Some(OsText(text.into_vec()))
        .filter(|entry| entry.as_variable().is_some())
        .context("expected NAME=value")
}

pub fn image(text: &str) -> Result<ImageSource> {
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

pub fn volume(text: OsString) -> Result<Volume> {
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
