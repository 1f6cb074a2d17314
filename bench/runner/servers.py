"""What stands at the far end of every chain, and how a client enters one."""

import os
from dataclasses import dataclass, field

from .lab import Lab

HOST = "127.0.0.1"
SMALL = b"hello, world\n"
LARGE = bytes(range(256)) * 4096
PAGES = {"/small": SMALL, "/large": LARGE}


@dataclass(frozen=True)
class Entrance:
    port: int
    prefix: str = ""
    headers: dict[str, str] = field(default_factory=dict)


def node_threads() -> int:
    """As many as an agent uses: one on up to two cores, and otherwise one for each core."""
    cores = len(os.sched_getaffinity(0))
    return 1 if cores <= 2 else cores


def start_nginx(lab: Lab, name: str, port: int, http: str) -> None:
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = " ".join(f"{kind}_temp_path {lab.path(kind)};" for kind in kinds)
    config = f"""
        daemon off;
        user root;
        worker_processes {node_threads()};
        pid {lab.path("nginx.pid")};
        events {{ worker_connections 4096; }}
        http {{
            access_log off;
            keepalive_requests 1000000000;
            {temporary}
            {http}
        }}
    """
    lab.start(name, "nginx", "-e", "stderr", "-c", lab.write("nginx.conf", config), port=port)


def web_port(lab: Lab) -> int:
    port = lab.port()
    large = lab.path("large")
    large.write_bytes(LARGE)
    server = f"""
        server {{
            listen {HOST}:{port} backlog=4096;
            location = /small {{ return 200 "{SMALL.decode()}"; }}
            location = /large {{ sendfile on; alias {large}; }}
        }}
    """
    start_nginx(lab, "web server", port, server)
    return port


def iperf_port(lab: Lab) -> int:
    """Each run starts a server of its own here."""
    return lab.port()
