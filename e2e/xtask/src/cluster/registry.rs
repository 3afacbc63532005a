//! Answers pulls from the images that the node already has, so that a pod whose pull policy is `Always` (the default
//! for `:latest`) starts with no network.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    thread,
};

use anyhow::{Context, Result};

use super::containerd::ctr;
use crate::shell::Run;

pub const ADDRESS: &str = "127.0.0.1:5055";
const BLOBS: &str = "/var/lib/containerd/io.containerd.content.v1.content/blobs/sha256";

pub fn serve() -> Result<u8> {
    for stream in TcpListener::bind(ADDRESS)?.incoming() {
        let stream = stream?;
        thread::spawn(move || answer(stream).inspect_err(|error| eprintln!("{error:#}")));
    }
    Ok(0)
}

fn answer(mut stream: TcpStream) -> Result<()> {
    let head: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let request = head.first().context("no request")?;
    let Some((kind, digest)) = look_up(request, &ctr().args(["images", "list"]).read()?) else {
        return Ok(write!(stream, "HTTP/1.0 404 Not Found\r\nContent-Length: 0\r\n\r\n")?);
    };
    let mut manifest = File::open(format!("{BLOBS}/{}", digest.trim_start_matches("sha256:")))?;
    let length = manifest.metadata()?.len();
    write!(
        stream,
        "HTTP/1.0 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nDocker-Content-Digest: {digest}\r\n\r\n"
    )?;
    if request.starts_with("GET") {
        io::copy(&mut manifest, &mut stream)?;
    }
    Ok(())
}

/// The media type and digest of the manifest that a request line asks for, from the table that `ctr images list` prints.
fn look_up(request: &str, images: &str) -> Option<(String, String)> {
    let (path, host) = request.split(' ').nth(1)?.strip_prefix("/v2/")?.split_once("?ns=")?;
    let (repository, tag) = path.split_once("/manifests/")?;
    let name = format!("{host}/{repository}:{tag}");
    images.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [listed, kind, digest, ..] if listed == name || digest == tag => Some((kind.into(), digest.into())),
        _ => None,
    })
}
