//! A newcomer's first commands, as they are typed, in a namespace where their fixed ports are free.

use super::sshd::Sshd;
use crate::harness::*;

const START_CONTROLLER: &str = "overlay-controller --data ctl --listen 127.0.0.1:7400 --init";

const EXPORT: &str = "export OVERLAY_PROFILE=ctl/admin.toml";

const START_AGENTS: [&str; 3] = [
    r#"overlay-agent --data hub   --join "$(overlayctl invite cloud.example)" --listen 127.0.0.1:7401"#,
    r#"overlay-agent --data plant --join "$(overlayctl invite plant.example --via cloud.example)" \
              --expose '(robot.plant.example)/api=http://127.0.0.1:9000' --expose '(robot.plant.example)/ssh=tcp://127.0.0.1:22'"#,
    r#"overlay-agent --data desk  --join "$(overlayctl invite vendor.example --via cloud.example)" \
              --http 127.0.0.1:8080 --forward '127.0.0.1:2222=(robot.plant.example)/ssh'"#,
];

const USE: &str = r#"
overlayctl grant add desk.vendor.example '(robot.plant.example)/api/#' --allow connect
overlayctl grant add vendor.example '(robot.plant.example)/ssh' --allow connect    # a forwarded port acts in its agent's name
TOKEN=$(overlayctl token create desk.vendor.example)
curl -H "Authorization: Bearer $TOKEN" 'http://127.0.0.1:8080/(robot.plant.example)/api/status'   # the backend sees /status
overlayctl trace '(robot.plant.example)' --from vendor.example
"#;

#[test]
#[ignore = "needs root, curl and OpenSSH"]
fn the_first_five_minutes_work_as_written() {
    Host::isolated().run(|| {
        let folder = tempfile::tempdir().unwrap();
        let shell = |script: String| Program::new("bash").folder(folder.path()).arg("-ec").arg(script);
        let terminal = |command: &str| shell(format!("{EXPORT}\nexec {command}")).start();
        let agents = || shell(format!("{EXPORT}\noverlayctl agent list --json")).run();
        let (web, sshd) = (Web::on(Port::fixed(9000)), Sshd::on(Port::fixed(22)));

        let mut daemons = vec![terminal(START_CONTROLLER)];
        eventually("the controller answers", || agents().status.success());
        for (command, name) in START_AGENTS.into_iter().zip(["cloud.example", "plant.example", "vendor.example"]) {
            daemons.push(terminal(command));
            eventually("the agent is online", || row(&agents().json(), &[("name", name)])["state"] == "online");
        }
        let printed = shell(format!("{EXPORT}{USE}")).run().ok();
        assert_mentions(&printed, &[r#""target":"/status""#, "cloud.example"]);
        assert_eq!(web.targets(), ["/status"]);
        sshd.assert_login("Port=2222");

        for daemon in &mut daemons {
            daemon.signal(SIGINT);
            daemon.wait().ok();
        }
    });
}
