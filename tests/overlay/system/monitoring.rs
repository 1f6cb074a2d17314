//! Prometheus's own checker accepts the metrics.

use crate::harness::*;

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics_of_both_daemons() {
    let site = Chain::new();
    site.desk().get(API).ok();
    site.desk().refused("/(plant.example)/api", 403, "denied");
    for daemon in [&site.net.controller, &site.vendor, &site.cloud, &site.plant] {
        let metrics = daemon.metrics();
        assert_mentions(&metrics, &["# TYPE overlay_"]);
        Program::new("promtool").words("check metrics").input(metrics).run().ok();
    }
}
