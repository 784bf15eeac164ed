"""Discovery through DNS, then partitions between encoders and a decoder, under load.

It needs network and mount namespaces of its own: `unshare -rnm python -m tests.partition MODEL`.
Each encoder gets a further one, with a link for the gateway and another for the decoder.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.fleet import get, metric, wait_for_replicas
from tests.support.load import CheckedLoad
from tests.support.processes import FREE_PORTS, TILEWIRE, Service, describe, started, wait_until

NETWORKS = {"gateway": "10.1", "decoder": "10.2"}
FLAGS = ["--stall-timeout=3"]


def run(command):
    subprocess.run(command.split(), check=True, timeout=30)


class Encoder:
    def __init__(self, number, model, stack):
        flags = [*FLAGS, "--host=0.0.0.0", "--dtype=float32"]
        process = started("encoder", model, *flags, program=["unshare", "-n", *TILEWIRE])
        self.number, self._pid = number, stack.enter_context(process).popen.pid
        own = Path("/proc/self/ns/net").stat().st_ino
        wait_until(lambda: Path(f"/proc/{self._pid}/ns/net").stat().st_ino != own, "a namespace")
        for peer, network in NETWORKS.items():
            run(f"ip link add {peer}{number} type veth peer name {peer} netns {self._pid}")
            run(f"ip address add {network}.{number}.1/24 dev {peer}{number}")
            run(f"ip link set {peer}{number} up")
            self._inside(f"ip address add {network}.{number}.2/24 dev {peer}")
            self._inside(f"ip link set {peer} up")
        self.address = f"{NETWORKS['gateway']}.{number}.2:50051"

    def cut_off(self):
        """Its replies vanish, and neither side is told."""
        self._inside(f"ip route add blackhole {NETWORKS['decoder']}.{self.number}.1")

    def reconnect(self):
        self._inside(f"ip route del blackhole {NETWORKS['decoder']}.{self.number}.1")

    def encoded_tiles(self):
        return describe(self.address).encoder.encoded_tiles

    def _inside(self, command):
        run(f"nsenter --net=/proc/{self._pid}/ns/net {command}")


def main(model, folder, stack):
    routes = subprocess.check_output(["ip", "route", "show", "table", "all"], timeout=30)
    assert not routes, "this changes links and mounts, so run it under `unshare -rnm`"
    run("ip link set lo up")
    hosts, host_conf = folder / "hosts", folder / "host.conf"
    hosts.touch()
    host_conf.write_text("multi on\n")
    run(f"mount --bind {hosts} /etc/hosts")
    run(f"mount --bind {host_conf} /etc/host.conf")

    def publish(*listed):
        lines = (
            f"{net}.{e.number}.2 for-{peer}\n" for e in listed for peer, net in NETWORKS.items()
        )
        hosts.write_text("".join(lines))

    first, second = (Encoder(number, model, stack) for number in range(2))
    publish(first)
    own = [*FLAGS, "--dtype=float32", "--grpc-port=50053", "--encoder=dns:for-decoder:50051"]
    stack.enter_context(started("decoder", model, *own))
    own = [*FLAGS, *FREE_PORTS, "--decoder=127.0.0.1:50053", "--encoder=dns:for-gateway:50051"]
    gateway = stack.enter_context(started("gateway", model, *own, "--disable-log-requests"))
    service = Service(gateway, ["127.0.0.1:50053", first.address, second.address])
    wait_for_replicas(service.url, 1, 1)
    load = CheckedLoad(service)
    assert (bool(first.encoded_tiles()), second.encoded_tiles()) == (True, 0)

    publish(first, second)
    load.until(lambda: wait_for_replicas(service.url, 2, 1))
    load.around(first.cut_off, 60)
    assert metric(get(f"{service.url}/metrics"), "tilewire_failovers_total", tier="encoder")
    assert second.encoded_tiles()

    def cut_off_all_for_a_while():
        second.cut_off()
        wait_until(lambda: not describe(service.workers[0]).decoder.encoders, "the partition")
        time.sleep(1)
        first.reconnect()
        second.reconnect()

    load.around(cut_off_all_for_a_while, 60)
    load.until(lambda: wait_for_replicas(service.url, 2, 1))

    publish(second)
    load.until(lambda: wait_for_replicas(service.url, 1, 1))
    before = first.encoded_tiles()
    load.around(lambda: None, 30)
    assert first.encoded_tiles() == before
    service.wait_until_nothing_is_held()
    print(f"{load.sent} requests, all as undisturbed; no leak")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as processes:
        main(sys.argv[1], Path(scratch), processes)
