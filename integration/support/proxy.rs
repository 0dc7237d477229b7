//! An HTTP proxy in front of the registry, which counts requests and injects faults.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use super::REGISTRY;

pub const PROXY: &str = "127.0.0.1:5001";

/// What the proxy does with one request.
pub enum Reply {
    /// Answers without asking the registry: a status, header lines, and a body.
    Answer(&'static str, String, String),
    /// Forwards the request and that many bytes of the response, and then calls the function. If
    /// that returns true it forwards the rest, and otherwise it closes the connection.
    InterruptAfter(u64, Box<dyn FnOnce() -> bool>),
}

impl Reply {
    /// Forwards the request and the whole response.
    pub fn forward() -> Self {
        Self::InterruptAfter(u64::MAX, Box::new(|| true))
    }

    pub fn answer(status: &'static str, body: &str) -> Self {
        Self::Answer(status, String::new(), body.to_owned())
    }

    pub fn with_header(status: &'static str, header: &str) -> Self {
        Self::Answer(status, format!("{header}\r\n"), String::new())
    }

    /// Answers 401, and tells the client to get a token from the service at that address.
    pub fn challenge(address: &str) -> Self {
        let realm = format!("realm=\"http://{address}/token\",service=\"test\"");
        Self::with_header("401 Unauthorized", &format!("WWW-Authenticate: Bearer {realm}"))
    }
}

pub struct Proxy {
    listener: TcpListener,
    request_heads: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    /// Listens at [`PROXY`]. `rule` is given each request's head: its first line and its headers.
    pub fn start(rule: impl Fn(&str) -> Reply + Send + Sync + 'static) -> Self {
        Self::start_at(PROXY, rule)
    }

    pub fn start_at(address: &str, rule: impl Fn(&str) -> Reply + Send + Sync + 'static) -> Self {
        let proxy =
            Self { listener: TcpListener::bind(address).unwrap(), request_heads: Arc::default() };
        let listener = proxy.listener.try_clone().unwrap();
        let request_heads = proxy.request_heads.clone();
        let rule = Arc::new(rule);
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let request_heads = request_heads.clone();
                let rule = rule.clone();
                thread::spawn(move || {
                    serve(client, |head| {
                        request_heads.lock().unwrap().push(head.to_owned());
                        rule(head)
                    })
                });
            }
        });
        proxy
    }

    /// How many requests so far had `text` in their head.
    pub fn count(&self, text: &str) -> usize {
        self.request_heads.lock().unwrap().iter().filter(|head| head.contains(text)).count()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both).unwrap();
    }
}

fn serve(mut client: TcpStream, rule: impl FnOnce(&str) -> Reply) -> io::Result<()> {
    let mut request = BufReader::new(&client);
    // Hang up on a TLS handshake, which unlike an HTTP method starts with no capital letter.
    if !request.fill_buf()?.first().is_some_and(u8::is_ascii_uppercase) {
        return Ok(());
    }
    let head: String = request
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .map(|line| line + "\r\n")
        .collect();
    let (bytes, should_continue): (u64, Box<dyn FnOnce() -> bool>) = match rule(&head) {
        Reply::Answer(status, headers, body) => {
            let length = body.len();
            return write!(
                client,
                "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n{body}"
            );
        }
        Reply::InterruptAfter(bytes, should_continue) => (bytes, should_continue),
    };
    let mut registry = TcpStream::connect(REGISTRY)?;
    write!(registry, "{head}Connection: close\r\n\r\n")?;
    if io::copy(&mut (&registry).take(bytes), &mut client)? == bytes && should_continue() {
        io::copy(&mut registry, &mut client)?;
    }
    Ok(())
}
