"""How long a transfer stalls when nftables silently drops the cheap side of a diamond."""

import hashlib
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from .lab import PATIENCE_SECONDS, Failure, Lab, run
from .overlay import Network
from .servers import HOST

BLOCK = 1 << 18
# Of transfer before the cut, and after it.
BEFORE_SECONDS = 0.5
AFTER_SECONDS = 2


def pour(port: int, done: threading.Event) -> bytes:
    block, digest = os.urandom(BLOCK), hashlib.sha256()
    with socket.create_connection((HOST, port), PATIENCE_SECONDS) as connection:
        while not done.is_set():
            block = os.urandom(8) + block[8:]
            digest.update(block)
            connection.sendall(block)
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)
    return digest.digest()


def drain(listener: socket.socket) -> tuple[bytes, float]:
    """Gives the checksum, and the longest wait for a byte."""
    digest, longest = hashlib.sha256(), 0.0
    with listener.accept()[0] as connection:
        connection.settimeout(PATIENCE_SECONDS)
        last = time.monotonic()
        while data := connection.recv(BLOCK):
            now = time.monotonic()
            longest, last = max(longest, now - last), now
            digest.update(data)
    return digest.digest(), longest


def stall_ms(lab: Lab, with_controller: bool) -> float:
    network = Network(lab)
    left, right, entrance, sink = lab.port(), lab.port(), lab.port(), lab.port()
    flags = {
        "left": f"--listen={HOST}:{left}",
        "right": f"--listen={HOST}:{right}",
        "a": f"--forward={HOST}:{entrance}=(c)/sink",
        "c": f"--expose=(c)/sink=tcp://{HOST}:{sink}",
    }
    processes = [network.agent(name, network.ctl("invite", name), flag) for name, flag in flags.items()]
    for end in "ac":
        network.ctl("link", "add", end, "left")
        network.ctl("link", "add", end, "right", "--cost=5")
    network.ctl("grant", "add", "a", "(c)/sink", "--allow=connect")
    if not with_controller:
        network.controller.stop()
    done = threading.Event()
    with socket.create_server((HOST, sink)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(PATIENCE_SECONDS)
        received, sent = pool.submit(drain, listener), pool.submit(pour, entrance, done)
        try:
            time.sleep(BEFORE_SECONDS)
            rules = f"type filter hook input priority 0; udp dport {left} drop; udp sport {left} drop;"
            run("nft", f"add table ip cut {{ chain input {{ {rules} }}; }}")
            time.sleep(AFTER_SECONDS)
        finally:
            done.set()
        checksum, longest = received.result()
    run("nft", "delete table ip cut")
    for process in (*processes, network.controller):
        process.stop()
    if checksum != sent.result():
        raise Failure("the checksums differ")
    return longest * 1000
