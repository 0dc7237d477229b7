//! The code generated from the part of etcd's protocol that Berth uses.
#![allow(clippy::enum_variant_names)]

tonic::include_proto!("etcdserverpb");
