//! Which of an image's platforms this host can run, and which it prefers.

use std::{fmt, io};

use serde::Deserialize;

use super::error::invalid;
use crate::model::printable;

#[derive(Clone, Deserialize)]
pub struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    variant: Option<String>,
}

/// How well a platform suits this host, from worst to best.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    /// A variant that Berth does not know, which may or may not run.
    UnknownVariant,
    /// A level of x86-64 that the CPU has.
    Level(u8),
    /// No variant. It runs on every host of the architecture, so all tasks of a job get the same
    /// image.
    Plain,
}

pub struct Host {
    architecture: &'static str,
    /// The CPU's x86-64 microarchitecture level, from 1 to 4. It is 0 on other architectures.
    level: u8,
}

impl Host {
    pub fn detect() -> Self {
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        Self { architecture, level: x86_64_level() }
    }

    pub fn has_architecture_of(&self, platform: &Platform) -> bool {
        platform.os.eq_ignore_ascii_case("linux")
            && platform.architecture.eq_ignore_ascii_case(self.architecture)
    }

    /// `None` if an image for that platform cannot run on this host.
    pub fn fit(&self, platform: &Platform) -> Option<Fit> {
        if !self.has_architecture_of(platform) {
            return None;
        }
        let variant = platform.variant.as_deref().unwrap_or_default().to_ascii_lowercase();
        let level = match (self.architecture, variant.as_str()) {
            (_, "") | ("amd64", "v1") | ("arm64", "v8" | "v8.0") => return Some(Fit::Plain),
            ("amd64", "v2") => 2,
            ("amd64", "v3") => 3,
            ("amd64", "v4") => 4,
            _ => return Some(Fit::UnknownVariant),
        };
        (level <= self.level).then_some(Fit::Level(level))
    }

    /// The error for an image that has only those platforms.
    pub fn mismatch<'a>(&self, offered: impl IntoIterator<Item = &'a Platform>) -> io::Error {
        // An index lists its attestations with the platform `unknown/unknown`.
        let offered: Vec<_> =
            offered.into_iter().filter(|platform| platform.os != "unknown").take(16).collect();
        let lacks_level = offered.iter().any(|platform| self.has_architecture_of(platform));
        let level = if lacks_level { format!("/v{}", self.level) } else { String::new() };
        let names: Vec<String> = offered.iter().map(ToString::to_string).collect();
        invalid(format!(
            "it is built for {}, and this host is linux/{}{level}\n  help: build it for linux/{1}",
            printable(&names.join(", ")),
            self.architecture
        ))
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)?;
        if let Some(variant) = &self.variant {
            write!(f, "/{variant}")?;
        }
        Ok(())
    }
}

#[cfg(target_arch = "x86_64")]
fn x86_64_level() -> u8 {
    macro_rules! has {
        ($($feature:tt),*) => { $(std::arch::is_x86_feature_detected!($feature))&&* };
    }
    let higher_levels = [
        has!("cmpxchg16b", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2"),
        has!("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "lzcnt", "movbe"),
        has!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    ];
    1 + higher_levels.into_iter().take_while(|&is_met| is_met).count() as u8
}

#[cfg(not(target_arch = "x86_64"))]
fn x86_64_level() -> u8 {
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_is_best_and_a_level_that_the_cpu_lacks_is_refused() {
        let host = Host { architecture: "amd64", level: 3 };
        let amd64 = |variant: &str| Platform {
            os: "linux".to_owned(),
            architecture: "amd64".to_owned(),
            variant: Some(variant.to_owned()),
        };
        let fits = ["v4", "v9", "v2", "V3", "v1"].map(|variant| host.fit(&amd64(variant)));
        assert!(fits[0].is_none() && fits.is_sorted_by(|worse, better| worse < better), "{fits:?}");
        let message = host.mismatch([&amd64("v4")]).to_string();
        assert!(
            message.contains("for linux/amd64/v4, and this host is linux/amd64/v3"),
            "{message}"
        );
    }
}
