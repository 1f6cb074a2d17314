//! How an HTTP client says who it is.

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::harness::*;

#[test]
fn a_token_works_in_each_form_and_never_reaches_the_backend() {
    let Chain { vendor, token, .. } = &Chain::new();
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("anyone:{token}")));
    for header in ["authorization", "proxy-authorization"] {
        for value in [&format!("Bearer {token}"), &format!("bearer {token}"), &basic] {
            let seen = &Http::new(&vendor.http).header(header, value).get(API).seen()["headers"];
            assert_eq!(seen["overlay-source"], "desk.vendor.example");
            assert!(seen[header].is_null() && !seen.to_string().contains(token), "{seen}");
        }
    }
}

#[test]
fn proxy_authorization_leaves_authorization_to_the_backend() {
    let site = Chain::new();
    let client = site.vendor.client("the-backends-own").header("proxy-authorization", format!("Bearer {}", site.token));
    assert_eq!(client.get(API).seen()["headers"]["authorization"], "Bearer the-backends-own");
}

#[test]
fn a_missing_or_wrong_token_is_refused() {
    let (site, other) = (Chain::new(), Network::new());
    let _owner = other.agent("vendor.example").start();
    let nobody = Http::new(&site.vendor.http);
    nobody.refused(API, 401, "bad_token");
    assert!(nobody.get(API).header("www-authenticate").is_some());
    for wrong in ["nonsense", &site.token[..site.token.len() - 1], &other.token("desk.vendor.example")] {
        assert!(!site.vendor.client(wrong).refused(API, 401, "bad_token").contains(wrong));
        nobody.clone().header("proxy-authorization", format!("Bearer {wrong}")).refused(API, 407, "bad_token");
    }
    assert_eq!(site.robot.web.targets(), [""; 0]);
}

#[test]
fn a_token_works_only_at_its_owner_or_where_it_is_sent() {
    let Chain { net, vendor, cloud, token, .. } = &Chain::new();
    cloud.client(token).refused(API, 401, "bad_token");
    let roaming = net.ctl("token create desk.vendor.example --at cloud.example");
    assert_eq!(cloud.client(&roaming).get(API).seen()["headers"]["overlay-source"], "desk.vendor.example");
    vendor.client(&roaming).refused(API, 401, "bad_token");
}

#[test]
fn a_client_with_no_credential_may_have_a_name_but_a_wrong_one_is_still_refused() {
    let Chain { net, vendor, token, .. } = &Chain::with("--anonymous http=guest.vendor.example", "");
    let guest = Http::new(&vendor.http);
    guest.refused(API, 403, "denied");
    net.allow("guest.vendor.example", "(robot.plant.example)/api/#");
    assert_eq!(guest.get(API).seen()["headers"]["overlay-source"], "guest.vendor.example");
    assert_eq!(vendor.client(token).get(API).seen()["headers"]["overlay-source"], "desk.vendor.example");
    vendor.client(&token[..token.len() - 1]).refused(API, 401, "bad_token");
}
