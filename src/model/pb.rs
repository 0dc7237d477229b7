//! The code generated from `proto/berth/v1`.
//!
//! It lies below the model so that a spec's fields, checks and wire form can share one file.
#![allow(clippy::enum_variant_names)]

tonic::include_proto!("berth.v1");
