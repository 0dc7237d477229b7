//! Stands before the registry, to count requests and to be a bad network.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use super::REGISTRY;

pub const PROXY: &str = "127.0.0.1:5001";

pub enum Treat {
    /// A status, any headers, and a body.
    Answer(&'static str, String, String),
    /// Passes that many bytes of the answer, and then the rest only if this returns true.
    After(u64, Box<dyn FnOnce() -> bool>),
}

impl Treat {
    pub fn pass() -> Self {
        Self::After(u64::MAX, Box::new(|| true))
    }

    pub fn answer(status: &'static str, body: &str) -> Self {
        Self::Answer(status, String::new(), body.to_owned())
    }

    pub fn with_header(status: &'static str, header: &str) -> Self {
        Self::Answer(status, format!("{header}\r\n"), String::new())
    }

    /// Asks for a token from the service at that address.
    pub fn challenge(address: &str) -> Self {
        let realm = format!("realm=\"http://{address}/token\",service=\"test\"");
        Self::with_header("401 Unauthorized", &format!("WWW-Authenticate: Bearer {realm}"))
    }
}

pub struct Proxy {
    listener: TcpListener,
    heads: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    /// `rule` is given each request's head.
    pub fn start(rule: impl Fn(&str) -> Treat + Send + Sync + 'static) -> Self {
        Self::start_at(PROXY, rule)
    }

    pub fn start_at(address: &str, rule: impl Fn(&str) -> Treat + Send + Sync + 'static) -> Self {
        let proxy = Self { listener: TcpListener::bind(address).unwrap(), heads: Arc::default() };
        let (listener, heads, rule) =
            (proxy.listener.try_clone().unwrap(), proxy.heads.clone(), Arc::new(rule));
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let (heads, rule) = (heads.clone(), rule.clone());
                thread::spawn(move || {
                    serve(client, |head| {
                        heads.lock().unwrap().push(head.to_owned());
                        rule(head)
                    })
                });
            }
        });
        proxy
    }

    pub fn count(&self, text: &str) -> usize {
        self.heads.lock().unwrap().iter().filter(|head| head.contains(text)).count()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both).unwrap();
    }
}

fn serve(mut client: TcpStream, rule: impl FnOnce(&str) -> Treat) -> io::Result<()> {
    let mut request = BufReader::new(&client);
    // It speaks no TLS.
    if !request.fill_buf()?.first().is_some_and(u8::is_ascii_uppercase) {
        return Ok(());
    }
    let head: String = request
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .map(|line| line + "\r\n")
        .collect();
    let (bytes, goes_on): (u64, Box<dyn FnOnce() -> bool>) = match rule(&head) {
        Treat::Answer(status, headers, body) => {
            let length = body.len();
            return write!(
                client,
                "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n{body}"
            );
        }

        Treat::After(bytes, goes_on) => (bytes, goes_on),
    };
    let mut registry = TcpStream::connect(REGISTRY)?;
    write!(registry, "{head}Connection: close\r\n\r\n")?;
    if io::copy(&mut (&registry).take(bytes), &mut client)? == bytes && goes_on() {
        io::copy(&mut registry, &mut client)?;
    }
    Ok(())
}
