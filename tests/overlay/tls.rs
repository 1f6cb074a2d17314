//! TLS towards clients at the onramp, and towards exposed backends.

use hyper::Version;

use crate::harness::*;

#[test]
fn the_https_onramp_has_the_networks_certificate_and_negotiates_its_version() {
    let port = Port::free();
    let site = Chain::with(&format!("--https {port}"), "");
    for name in ["vendor.example", "localhost", "127.0.0.1"] {
        let client = Http::new(&port).bearer(&site.token).tls(&site.net.ca(), name);
        for (client, version) in [(client.clone(), Version::HTTP_11), (client.http2(), Version::HTTP_2)] {
            let reply = client.get(API);
            assert_eq!(reply.seen()["headers"]["x-forwarded-proto"], "https");
            assert_eq!(reply.version, version);
        }
    }
    assert!(Http::new(&port).tls(&site.net.ca(), "plant.example").open().is_err());
}

#[test]
fn the_https_onramp_takes_its_owners_certificate() {
    let (net, port, ca) = (Network::new(), Port::free(), Authority::new("public"));
    let certificate = ca.issue("service.vendor.example");
    net.write("cert.pem", certificate.pem());
    net.write("key.pem", certificate.key_pem());
    let site = Chain::on(net, &format!("--https {port} --tls-cert cert.pem --tls-key key.pem"), "");
    Http::new(&port).bearer(&site.token).tls(&ca.pem(), "service.vendor.example").get(API).ok();
}

#[test]
fn an_https_backend_is_verified_by_root_ca_or_pin() {
    let net = Network::new();
    let [public, plant, other] = ["public", "plant", "other"].map(Authority::new);
    net.write("roots.pem", public.pem());
    net.write("plant.pem", plant.pem());
    net.write("other.pem", other.pem());
    let [trusted, by_address, by_name] =
        [public.issue("127.0.0.1"), plant.issue("127.0.0.1"), plant.issue("arm.local")];
    let own = Certificate::self_signed("127.0.0.1");
    net.write("own.pem", own.pem());
    let cases = [
        (&own, "#ca=own.pem".into(), true),
        (&own, "#ca=own.pem&name=arm.local".into(), false),
        (&own, "#ca=plant.pem".into(), false),
        (&trusted, String::new(), true),
        (&trusted, "#ca=plant.pem".into(), false),
        (&by_address, String::new(), false),
        (&by_address, "#ca=plant.pem".into(), true),
        (&by_address, "#ca=other.pem".into(), false),
        (&by_name, "#ca=plant.pem".into(), false),
        (&by_name, "#ca=plant.pem&name=arm.local".into(), true),
        (&by_name, "#ca=plant.pem&name=leg.local".into(), false),
        (&by_name, format!("#pin=sha256:{}", by_name.fingerprint()), true),
        (&trusted, format!("#pin=sha256:{}", by_name.fingerprint()), false),
    ];
    let cases = cases.map(|(certificate, options, works)| (Web::tls(certificate), options, works));
    let mut plan = net.agent("plant.example").env("SSL_CERT_FILE", "roots.pem");
    for (number, (web, options, _)) in cases.iter().enumerate() {
        plan = plan.expose(&format!("/{number}"), format!("{web}/base{options}"));
    }
    let agent = plan.start();
    net.allow("plant.example", "(plant.example)/#");
    let client = agent.client(&net.token("plant.example"));
    for (number, (web, options, works)) in cases.iter().enumerate() {
        let path = format!("/{number}/x");
        if *works {
            assert_eq!(client.get(&path).seen()["target"], "/base/x", "{options}");
        } else {
            assert_mentions(&client.refused(&path, 502, "backend_refused"), &["certificate"]);
            assert_eq!(web.targets(), [""; 0], "{options}");
        }
    }
}
