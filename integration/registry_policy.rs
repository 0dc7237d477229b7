//! The operator's flags for registries: mirrors, certificates, and the hosts that may be reached.

use std::fs;

use rcgen::{BasicConstraints, Certificate, CertificateParams, DnType, IsCa, Issuer, KeyPair};

use crate::{
    image_pulls::{make_printing_image, push_large_image},
    registry_logins::{DOCKER_CONFIG, ana_with_logins, write_logins},
    support::{ANA, CommandExt, Daemon, Network, PROXY, Proxy, REGISTRY, ROOT, Reply, Sandbox},
};

crate::tests![
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_AMirrorServesFirstAndSeesNoLogin,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_AMirrorThatFailsIsSkipped,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ACertificateInCertsDServesOnlyItsRegistry,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_AnInsecureRegistryMayBeSelfSigned,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_OnlyAllowedHostsGetRequests,
];

const OTHER: &str = "127.0.0.1:5002";

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_AMirrorServesFirstAndSeesNoLogin(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    make_printing_image(s, "copy", "");
    make_printing_image(s, "original", "");
    s.push("copy", "library/busybox", "");
    s.push("copy", "cache/public", "");
    s.push("original", "public", "");
    s.push("original", "private", "");
    let ask_for_password =
        || Reply::with_header("401 Unauthorized", "WWW-Authenticate: Basic realm=\"a\"");
    let mirror = Proxy::start_at(OTHER, move |head| match head.contains("private") {
        true => ask_for_password(),
        false => Reply::forward(),
    });
    let origin = Proxy::start(move |head| match head.contains("authorization: Basic") {
        true => Reply::forward(),
        false => ask_for_password(),
    });
    let _up =
        s.up(&format!("--registry-mirror http://{OTHER} --registry-mirror {PROXY}={OTHER}/cache"));
    write_logins(s, DOCKER_CONFIG, &[(PROXY, "team:secret"), ("docker.io", "team:secret")]);
    let run = |name: &str| ana_with_logins(s, &format!("run --image {name}")).succeeds();

    assert_eq!(run("busybox"), "copy");
    assert_eq!(run(&format!("{PROXY}/public")), "copy");
    assert_eq!(origin.count(""), 0);
    assert_eq!(run(&format!("{PROXY}/private")), "original");
    assert!(mirror.count("/cache/private/") > 0);
    assert_eq!(mirror.count("authorization"), 0);
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_AMirrorThatFailsIsSkipped(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    let image = push_large_image(s);
    let _origin = Proxy::start(|_| Reply::forward());
    // One is down, one is busy, and one has the manifest and then breaks off each layer.
    let busy = Proxy::start_at("127.0.0.1:5003", |_| {
        Reply::with_header("503 Service Unavailable", "Retry-After: 100")
    });
    let partial = Proxy::start_at("127.0.0.1:5004", |head| match head.contains("range: ") {
        true => Reply::answer("404 Not Found", ""),
        false => Reply::InterruptAfter(100_000, Box::new(|| false)),
    });
    let flags =
        [5002, 5003, 5004].map(|port| format!("--registry-mirror {PROXY}=127.0.0.1:{port}"));
    let _up = s.up(&flags.join(" "));
    assert_eq!(
        s.berth_as(ANA, &format!("run {image} -- ls -s /large")).succeeds().trim(),
        "8192 /large"
    );
    assert!(busy.count("") == 1 && partial.count("range: ") > 0);

    s.berth_as(ANA, &format!("run --image {PROXY}/missing"))
        .fails(125, "the registry does not have it")
        .exits(125, "note: the mirror 127.0.0.1:5003 failed too: 503");
}

/// The parameters and key of a certificate authority, as `openssl req -x509` makes one. It is also
/// valid as the certificate of the server `name`.
fn authority(name: &str) -> (CertificateParams, KeyPair) {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "test authority");
    (params, KeyPair::generate().unwrap())
}

/// Serves the images of the plain registry, with TLS, at 10.0.0.1 and that port.
fn tls_registry(s: &Sandbox, port: u16, certificate: &Certificate, key: &KeyPair) -> Daemon {
    s.write(&format!("{port}.pem"), &(certificate.pem() + &key.serialize_pem()));
    let http =
        format!("{{addr: '10.0.0.1:{port}', tls: {{certificate: {port}.pem, key: {port}.pem}}}}");
    let storage = "{filesystem: {rootdirectory: registry}}";
    s.write(&format!("{port}.yaml"), &format!("version: 0.1\nhttp: {http}\nstorage: {storage}\n"));
    let mut command = s.command(ROOT, "docker-registry");
    Daemon::spawn(command.args(["serve", &format!("{port}.yaml")])).foreign().ready("listening on")
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ACertificateInCertsDServesOnlyItsRegistry(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _plain = s.registry(None);
    make_printing_image(s, "a", "");
    s.push("a", "a", "");
    let (params, ca_key) = authority("10.0.0.1");
    let ca = params.self_signed(&ca_key).unwrap();
    let key = KeyPair::generate().unwrap();
    let server = CertificateParams::new(["10.0.0.1".to_owned()]).unwrap();
    let signed = server.signed_by(&key, &Issuer::from_params(&params, &ca_key)).unwrap();
    let misnamed = authority("10.0.0.2").0.self_signed(&key).unwrap();
    let mut expired = authority("10.0.0.1").0;
    expired.not_after = rcgen::date_time_ymd(2001, 1, 1);
    let expired = expired.self_signed(&key).unwrap();
    let _registries = [
        tls_registry(s, 6001, &signed, &key),
        tls_registry(s, 6002, &signed, &key),
        tls_registry(s, 6003, &ca, &ca_key),
        tls_registry(s, 6004, &misnamed, &key),
        tls_registry(s, 6005, &expired, &key),
    ];
    let trust = |dir: &str, port: u16, pem: &str| {
        let dir = format!("{dir}/10.0.0.1:{port}");
        fs::create_dir_all(s.path(&dir)).unwrap();
        s.write(&format!("{dir}/ca.crt"), pem);
    };
    let run = |port: u16| s.berth_as(ANA, &format!("run --pull --image 10.0.0.1:{port}/a"));

    // The tmpfs hides skopeo's configuration too, which is fine now that the push is done.
    const CERTS: &str = "/etc/containers/certs.d";
    s.mount_tmpfs("/etc/containers", "mode=755");
    let up = s.up("");
    trust(CERTS, 6001, &format!("\u{feff}{}", ca.pem().replace('\n', "\r\n")));
    assert_eq!(run(6001).succeeds(), "a");
    run(6002).fails(125, "UnknownIssuer").exits(125, "certs.d");
    trust(CERTS, 6002, "no PEM");
    run(6002).fails(125, "6002/ca.crt has no certificate in it");
    trust(CERTS, 6003, &ca.pem());
    assert_eq!(run(6003).succeeds(), "a");
    trust(CERTS, 6004, &misnamed.pem());
    run(6004).fails(125, "not valid for name");
    trust(CERTS, 6005, &expired.pem());
    run(6005).fails(125, "expired");
    drop(up);

    std::fs::create_dir(s.path("own")).unwrap();
    let _up = s.up("--registry-certs own");
    trust("own", 6002, &ca.pem());
    assert_eq!(run(6002).succeeds(), "a");
    run(6001).fails(125, "UnknownIssuer");
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_AnInsecureRegistryMayBeSelfSigned(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _plain = s.registry(None);
    make_printing_image(s, "a", "");
    s.push("a", "a", "");
    let (params, key) = authority("another.name");
    let certificate = params.self_signed(&key).unwrap();
    let _registries = [6001, 6002].map(|port| tls_registry(s, port, &certificate, &key));
    let _without_tls = Proxy::start_at("10.0.0.1:6003", |_| Reply::forward());
    let _up = s.up("--insecure-registry 10.0.0.1:6001 --insecure-registry 10.0.0.1:6003");
    let run = |port: u16| s.berth_as(ANA, &format!("run --image 10.0.0.1:{port}/a"));
    assert_eq!(run(6001).succeeds(), "a");
    run(6002).fails(125, "invalid peer certificate");
    assert_eq!(run(6003).succeeds(), "a");
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_OnlyAllowedHostsGetRequests(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _registry = s.registry(None);
    make_printing_image(s, "a", "");
    for name in ["plain", "token", "moved"] {
        s.push("a", name, "");
    }
    let other = Proxy::start_at(OTHER, |head| match head.starts_with("GET /token") {
        true => Reply::answer("200 OK", r#"{"token": "ticket"}"#),
        false => Reply::forward(),
    });
    let _proxy = Proxy::start(|head| {
        let path = head.split(' ').nth(1).unwrap();
        match path.split('/').nth(2) {
            Some("token" | "moved") if head.contains("Bearer") && path.contains("/blobs/") => {
                Reply::with_header(
                    "307 Temporary Redirect",
                    &format!("Location: http://{OTHER}{path}"),
                )
            }
            Some("token") if !head.contains("Bearer") => Reply::challenge(OTHER),
            Some("moved") => {
                Reply::with_header("302 Found", &format!("Location: http://{OTHER}{path}"))
            }
            _ => Reply::forward(),
        }
    });
    let run = |name: &str| s.berth_as(ANA, &format!("run --image {name}"));
    let forbidden = format!("{OTHER}, which this agent may not reach");

    let up = s.up(&format!("--allow-registry {PROXY}"));
    assert_eq!(run(&format!("{PROXY}/plain")).succeeds(), "a");
    run(&format!("{OTHER}/plain")).fails(125, &format!("--allow-registry {OTHER}"));
    run(&format!("{PROXY}/token")).fails(125, &format!("token service is at {forbidden}"));
    run(&format!("{PROXY}/moved")).fails(125, &format!("redirects to {forbidden}"));
    assert_eq!(other.count(""), 0);
    drop(up);

    let up = s.up(&format!("--allow-registry {PROXY} --allow-registry {OTHER}"));
    assert_eq!(run(&format!("{PROXY}/token")).succeeds(), "a");
    assert_eq!(run(&format!("{PROXY}/moved")).succeeds(), "a");
    // The token is the registry's, and does not follow a redirect.
    assert!(other.count("/v2/token/blobs/") > 0 && other.count("Bearer") == 0);
    drop(up);

    // A mirror needs no flag, and its registry is not the fallback unless that is allowed.
    let before = other.count("");
    let _up = s.up(&format!("--allow-registry nvcr.io --registry-mirror {OTHER}={REGISTRY}"));
    assert_eq!(run(&format!("{OTHER}/plain")).succeeds(), "a");
    run(&format!("{OTHER}/missing")).fails(125, &forbidden);
    assert_eq!(other.count(""), before);
    run(&format!("{PROXY}/plain")).fails(125, "may not reach");
}
