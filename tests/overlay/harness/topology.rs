//! Ready-made networks, in which `vendor.example` reaches a robot's services at `plant.example`.

use super::{Agent, AgentPlan, Backend, Http, Manual, Network, Port, Web};

pub const API: &str = "/(robot.plant.example)/api";
pub const ECHO: &str = "(robot.plant.example)/echo";
pub const MANUAL: &str = "(robot.plant.example)/manual";

/// The robot's backends, and the vendor's forwarded ports to them.
pub struct Robot {
    pub web: Web,
    pub manual: Manual,
    pub echo: Backend,
    pub to_web: Port,
    pub to_manual: Port,
    pub to_echo: Port,
}

impl Robot {
    fn new() -> Self {
        let [to_web, to_manual, to_echo] = [(); 3].map(|()| Port::free());
        Self { web: Web::new(), manual: Manual::new(), echo: Backend::echo(), to_web, to_manual, to_echo }
    }

    fn plant<'a>(&self, net: &'a Network) -> AgentPlan<'a> {
        net.agent("plant.example").expose(API, &self.web).expose(MANUAL, &self.manual).expose(ECHO, &self.echo)
    }

    fn vendor<'a>(&self, net: &'a Network) -> AgentPlan<'a> {
        let plan = net.agent("vendor.example").forward(&self.to_web, API);
        plan.forward(&self.to_manual, MANUAL).forward(&self.to_echo, ECHO)
    }
}

/// Lets `vendor.example` and `desk.vendor.example` reach all of the robot, and gives the desk's token.
fn admit_vendor(net: &Network) -> String {
    net.allow("vendor.example", "(robot.plant.example)/#");
    net.allow("desk.vendor.example", "(robot.plant.example)/#");
    net.token("desk.vendor.example")
}

/// `vendor.example → cloud.example ← plant.example`. Both ends enrol through the cloud, so the links stay up.
pub struct Chain {
    pub vendor: Agent,
    pub plant: Agent,
    pub cloud: Agent,
    pub net: Network,
    pub robot: Robot,
    pub token: String,
}

impl Chain {
    pub fn new() -> Self {
        Self::with("", "")
    }

    /// With more flags for the two ends.
    pub fn with(vendor_flags: &str, plant_flags: &str) -> Self {
        Self::on(Network::new(), vendor_flags, plant_flags)
    }

    pub fn on(net: Network, vendor_flags: &str, plant_flags: &str) -> Self {
        let robot = Robot::new();
        let cloud = net.agent("cloud.example").start();
        let plant = robot.plant(&net).via(&cloud).flags(plant_flags).start();
        let vendor = robot.vendor(&net).via(&cloud).flags(vendor_flags).start();
        Self { token: admit_vendor(&net), vendor, plant, cloud, net, robot }
    }

    /// `desk.vendor.example` at the vendor's HTTP onramp.
    pub fn desk(&self) -> Http {
        self.vendor.client(&self.token)
    }
}

/// `vendor.example` and `plant.example` each dial `left.example`, at cost 1, and `right.example`, at cost 5.
/// Every agent reaches the controller itself, so the links are lazy.
pub struct Diamond {
    pub vendor: Agent,
    pub plant: Agent,
    pub left: Agent,
    pub right: Agent,
    pub net: Network,
    pub robot: Robot,
    pub token: String,
}

impl Diamond {
    pub fn new() -> Self {
        let (net, robot) = (Network::new(), Robot::new());
        let [left, right] = ["left.example", "right.example"].map(|name| net.agent(name).start());
        let (plant, vendor) = (robot.plant(&net).start(), robot.vendor(&net).start());
        for end in ["vendor.example", "plant.example"] {
            net.ctl(format!("link add {end} left.example --cost 1"));
            net.ctl(format!("link add {end} right.example --cost 5"));
        }
        Self { token: admit_vendor(&net), vendor, plant, left, right, net, robot }
    }

    /// `desk.vendor.example` at the vendor's HTTP onramp.
    pub fn desk(&self) -> Http {
        self.vendor.client(&self.token)
    }
}
