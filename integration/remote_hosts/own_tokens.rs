//! Tokens that users make for themselves.

use super::fleet::{LISTEN, MASTER};
use crate::support::{ANA, BEN, CommandExt, Network, Sandbox};

crate::tests![
    ROOT_CGROUPS_NETNS_AUserMakesListsAndRevokesOnlyTheirOwnTokens,
    ROOT_CGROUPS_NETNS_AUsersOwnTokensAreLimited,
];

fn ROOT_CGROUPS_NETNS_AUserMakesListsAndRevokesOnlyTheirOwnTokens(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _master = s.master(LISTEN);
    let of_others = [s.token(""), s.token("--user ben"), s.token("--user root")];
    let token = s.berth_as(ANA, "token create --user ana").succeeds();
    s.remote("ana", &format!("login {MASTER} --token {token}")).fails(0, " as ana");
    let before = s.berth("token list").succeeds();

    let creations = ["", "--user ben", "--user root"].map(|flags| format!("token create {flags}"));
    let revocations = of_others.map(|token| format!("token revoke {token}"));
    for words in creations.iter().chain(&revocations).chain([&"token revoke --user ben".into()]) {
        s.berth_as(ANA, words).fails(1, "only root and the master's own user");
        s.remote("ana", words).fails(1, "only root and the master's own user");
    }
    let listed = s.remote("ana", "token list --json").json();
    let [login] = &listed.as_array().unwrap()[..] else { panic!("{listed}") };
    let revoke = format!("token revoke {}", login["id"].as_str().unwrap());
    s.berth_as(BEN, &revoke).fails(1, "no token or login of yours");
    assert_eq!(s.berth("token list").succeeds(), before);

    let unused = s.remote("ana", "token create --user ana").succeeds();
    s.berth_as(ANA, &revoke).succeeds();
    s.remote("ana", "ps").fails(1, "revoked");
    s.berth_as(ANA, "token revoke --user ana").succeeds();
    s.remote("ana", &format!("login {MASTER} --token {unused}")).fails(1, "was revoked");
}

fn ROOT_CGROUPS_NETNS_AUsersOwnTokensAreLimited(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _master = s.master(LISTEN);
    let create = |flags: &str| s.berth_as(ANA, &format!("token create --user ana {flags}"));
    create("--lifetime 25h").fails(1, "can last 1d at most");
    create("--uses 4294967295").fails(1, "you may have 10 logins");
    let expired = create("--lifetime 0").succeeds();
    s.log_in("ana", MASTER);
    let many = create("--uses 9 --lifetime 1d").succeeds();
    create("").fails(1, "and have 10");
    // A dead token's record goes when she makes the next, so that she cannot pile them up.
    s.remote("ana", &format!("login {MASTER} --token {expired}")).fails(1, "the token is wrong");
    s.berth_as(BEN, "token create --user ben").succeeds();
    s.berth_as(ANA, &format!("token revoke {many}")).succeeds();
    create("").succeeds();
    s.token("--user ana --uses 100 --lifetime 30d");
}
