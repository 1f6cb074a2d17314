"""Three agents in a chain, A to B to C, with default settings."""

import http.client
from dataclasses import dataclass

from .lab import PATIENCE_SECONDS, Lab, Process, run
from .servers import HOST, Entrance, iperf_port, web_port


@dataclass(frozen=True)
class Overlay:
    agents: list[Process]
    bulk: Entrance
    forwarded: Entrance
    onramp: Entrance


def is_ready(port: int) -> bool:
    connection = http.client.HTTPConnection(HOST, port, timeout=PATIENCE_SECONDS)
    try:
        connection.request("GET", "/readyz")
        return connection.getresponse().status == 200
    finally:
        connection.close()


class Network:
    """A controller, and the means to add agents."""

    def __init__(self, lab: Lab) -> None:
        self.lab, self.data, port = lab, lab.path("controller"), lab.port()
        flags = (f"--data={self.data}", f"--listen={HOST}:{port}", "--init")
        self.controller = lab.start("controller", lab.binaries / "overlay-controller", *flags, port=port)

    def ctl(self, *arguments: str) -> str:
        return run(self.lab.binaries / "overlayctl", "--profile", self.data / "admin.toml", *arguments).strip()

    def agent(self, letter: str, invitation: str, *flags: str) -> Process:
        lab, metrics = self.lab, self.lab.port()
        flags += (f"--data={lab.path(letter)}", f"--join={invitation}", f"--metrics={HOST}:{metrics}")
        process = lab.start(f"agent {letter}", lab.binaries / "overlay-agent", *flags, port=metrics)
        process.wait_until("become ready", lambda: is_ready(metrics))
        return process


def chain(lab: Lab) -> Overlay:
    network = Network(lab)
    ctl, agent = network.ctl, network.agent
    web, iperf = lab.shared(web_port), lab.shared(iperf_port)
    bulk, forwarded, onramp = lab.port(), lab.port(), lab.port()
    b = agent("B", ctl("invite", "b.example"), f"--listen={HOST}:{lab.port()}")
    c = agent(
        "C",
        ctl("invite", "c.example", "--via", "b.example"),
        f"--expose=(c.example)/bulk=tcp://{HOST}:{iperf}",
        f"--expose=(c.example)/raw=tcp://{HOST}:{web}",
        f"--expose=(c.example)/web=http://{HOST}:{web}",
    )
    a = agent(
        "A",
        ctl("invite", "a.example", "--via", "b.example"),
        f"--forward={HOST}:{bulk}=(c.example)/bulk",
        f"--forward={HOST}:{forwarded}=(c.example)/raw",
        f"--http={HOST}:{onramp}",
    )
    ctl("grant", "add", "a.example", "(c.example)/+", "--allow", "connect")
    ctl("grant", "add", "client.a.example", "(c.example)/web/#", "--allow", "connect")
    bearer = {"Authorization": f"Bearer {ctl('token', 'create', 'client.a.example')}"}
    return Overlay([a, b, c], Entrance(bulk), Entrance(forwarded), Entrance(onramp, "/(c.example)/web", bearer))
