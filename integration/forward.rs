//! `berth forward`. Each test has network namespaces, and so has its ports to itself.

use std::{
    io::{ErrorKind, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};

use crate::support::{ANA, BEN, Background, CommandExt, Network, Sandbox};

crate::tests![
    ROOT_CGROUPS_NETNS_ForwardCarriesConnectionsBetweenHosts,
    ROOT_CGROUPS_NETNS_ForwardBeginsOnceItsTaskLeavesThisHost,
    ROOT_CGROUPS_NETNS_PYTHON_ForwardServesNoOtherUserAndConnectsAsTheOwner,
    ROOT_CGROUPS_NETNS_ForwardSaysWhatIsWrongAndOutlivesARestart,
];

fn start_sleeper(s: &Sandbox) {
    s.berth_as(ANA, "submit -- sleep 600").succeeds();
    s.wait("1.0 --state TASK_RUNNING");
}

/// Kills job 1, at which `forward` must end, having said `complaint` at some time.
#[track_caller]
fn finish(s: &Sandbox, forward: Background, complaint: &str) {
    s.berth("kill 1").succeeds();
    s.wait("1 --state KILLED");
    forward.finish().exits(0, "task 1.0 has ended").exits(0, complaint);
}

fn read_all(mut connection: &TcpStream) -> Result<Vec<u8>, ErrorKind> {
    let mut bytes = Vec::new();
    connection.read_to_end(&mut bytes).map(|_| bytes).map_err(|error| error.kind())
}

fn ROOT_CGROUPS_NETNS_ForwardCarriesConnectionsBetweenHosts(s: &Sandbox) {
    let network = Network::new(s, 3);
    let address = "10.0.0.1:7070";
    let _master = s.master(&format!("--listen {address}"));
    let mut agent = s.remote_agent("far", address, &format!("--join {}", s.token("")));
    let _agent = network.spawn_on(2, &mut agent).ready("registered with the master");
    start_sleeper(s);
    let server = network.on(2, || TcpListener::bind("127.0.0.1:8888").unwrap());
    network.on(3, || {
        s.log_in("ana", address);
        s.log_in("ben", address);
        s.remote("ben", "forward 1 8888").fails(1, "job 1 belongs to ana");
        let mut forward = s.remote("ana", "forward 1 8888").start();
        assert_eq!(forward.line(), "localhost:8888 reaches port 8888 of task 1.0");
        let _idle = (TcpStream::connect("127.0.0.1:8888").unwrap(), server.accept().unwrap());

        // The answer comes only after the client has ended its own direction.
        let bytes: Vec<u8> = (0..5_000_000u32).map(|n| (n % 251) as u8).collect();
        let mut client = TcpStream::connect("127.0.0.1:8888").unwrap();
        let (mut accepted, _) = server.accept().unwrap();
        let echo = thread::spawn(move || accepted.write_all(&read_all(&accepted).unwrap()));
        client.write_all(&bytes).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        assert!(read_all(&client) == Ok(bytes));
        echo.join().unwrap().unwrap();
        finish(s, forward, "");
    });
}

fn ROOT_CGROUPS_NETNS_ForwardBeginsOnceItsTaskLeavesThisHost(s: &Sandbox) {
    let network = Network::new(s, 3);
    let address = "10.0.0.1:7070";
    let _master = s.master(&format!("--listen {address}"));
    let start_agent = |host, name| {
        let mut agent = s.remote_agent(name, address, &format!("--join {}", s.token("")));
        network.spawn_on(host, &mut agent).ready("registered with the master")
    };
    let _near = start_agent(2, "near");
    start_sleeper(s);
    let _far = start_agent(3, "far");
    let server = network.on(3, || TcpListener::bind("127.0.0.1:8888").unwrap());
    network.on(2, || {
        let mut forward = s.berth_as(ANA, "forward 1 8888").start();
        assert!(forward.line().contains("needs no forwarding"));
        s.berth("agents drain near").succeeds();
        s.berth("requeue 1").succeeds();
        assert_eq!(forward.line(), "localhost:8888 reaches port 8888 of task 1.0");
        let client = TcpStream::connect("127.0.0.1:8888").unwrap();
        server.accept().unwrap().0.write_all(b"moved").unwrap();
        assert_eq!(read_all(&client), Ok(b"moved".into()));
        finish(s, forward, "");
    });
}

fn ROOT_CGROUPS_NETNS_PYTHON_ForwardServesNoOtherUserAndConnectsAsTheOwner(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _up = s.up("");
    start_sleeper(s);
    let server = TcpListener::bind("127.0.0.1:8888").unwrap();
    let mut forward = s.berth_as(ANA, "forward 1.0 9000:8888").start();
    forward.line();
    let send_as = |user| {
        let program = format!(
            "import socket; c = socket.create_connection(('127.0.0.1', 9000)); c.send(b'{user}'); c.recv(1)"
        );
        s.command(user, "/usr/bin/python3").args(["-c", &program]).start()
    };
    send_as(BEN).finish();
    let client = send_as(ANA);
    let (mut accepted, _) = server.accept().unwrap();
    let mut sender = [0; 5];
    accepted.read_exact(&mut sender).unwrap();
    assert_eq!(&sender, b"61000");
    let socket = s.shell(ANA, "ss -Hte dport = :8888").succeeds();
    assert!(socket.contains(" uid:61000 "), "{socket}");
    drop(accepted);
    client.finish().exits(0, "");
    finish(s, forward, "refused a connection from uid 62000");
}

fn ROOT_CGROUPS_NETNS_ForwardSaysWhatIsWrongAndOutlivesARestart(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let master = s.master("");
    let mut agent = s.agent("");
    start_sleeper(s);
    for ports in ["0", "1:0", "65536", "a:1", "1:2:3"] {
        s.berth_as(ANA, &format!("forward 1 {ports}")).fails(2, "expected a port");
    }
    s.berth_as(ANA, "forward 1.1 8888").fails(1, "there is no task 1.1");
    s.berth_as(ANA, "forward 1 8888").start().until_line("needs no forwarding");

    let mut forward = s.berth_as(ANA, "forward 1 9000:8888").start();
    forward.line();
    s.berth_as(ANA, "forward 1 9000:8888").fails(1, "cannot listen on port 9000");
    let connect = || TcpStream::connect("127.0.0.1:9000").unwrap();
    assert_eq!(read_all(&connect()), Err(ErrorKind::ConnectionReset));

    // A connection that is cut off is reset at both ends, and the next one works.
    let server = TcpListener::bind("127.0.0.1:8888").unwrap();
    let client = connect();
    let (mut accepted, _) = server.accept().unwrap();
    accepted.write_all(b"x").unwrap();
    (&client).read_exact(&mut [0]).unwrap();
    master.crash();
    assert_eq!(read_all(&client), Err(ErrorKind::ConnectionReset));
    assert_eq!(read_all(&accepted), Err(ErrorKind::ConnectionReset));
    let _master = s.master("");
    agent.until("registered with the master");
    let client = connect();
    server.accept().unwrap().0.write_all(b"again").unwrap();
    assert_eq!(read_all(&client), Ok(b"again".into()));
    finish(s, forward, "cannot connect to port 8888 on the task's host");
    s.berth_as(ANA, "forward 1 8888").fails(1, "task 1.0 is not running");
}
