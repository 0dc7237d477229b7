//! Compiles the protocol with protox, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const PROTOS: [&str; 5] = [
    "berth/v1/client.proto",
    "berth/v1/agent.proto",
    "berth/v1/executor.proto",
    "berth/v1/identity.proto",
    "berth/v1/errors.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(PROTOS, ["proto"])?;
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        .btree_map(".")
        .bytes(".berth.v1.OutputPiece.data")
        .bytes(".berth.v1.InputChunk.data")
        .bytes(".berth.v1.ExecInput.data")
        .bytes(".berth.v1.TunnelFrame.message")
        .bytes(".berth.v1.TunnelReply.message")
        .bytes(".berth.v1.AcceptTunnelRequest.message")
        .boxed(".berth.v1.MasterMessage.kind.launch")
        .boxed(".berth.v1.MasterMessage.kind.fetch_image")
        .compile_fds(descriptors)?;
    let etcd = protox::compile(["etcd/etcd.proto"], ["proto"])?;
    tonic_prost_build::configure().build_server(false).compile_fds(etcd)?;
    Ok(())
}
