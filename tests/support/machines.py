"""Two machines, as network, mount and host-name namespaces, joined by virtual links."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.processes import TILEWIRE, started

_KINDS = ["--net", "--mount", "--uts"]
_UNSHARE = ["unshare", *_KINDS]
_AS_ROOT = [*_UNSHARE, "--map-root-user"]
_WAIT = ["sh", "-c", "echo && read line"]


def require_namespaces(unshare):
    has_tools = all(map(shutil.which, ["unshare", "nsenter", "ip"]))
    if not has_tools or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("it needs iproute2, and the right to make namespaces")


class Machine:
    def __init__(self, name, hosts, unshare, stack):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = stack.enter_context(subprocess.Popen([*unshare, *_WAIT], **pipes))
        assert holder.stdout.readline(), "no namespace was made"
        self.pid = holder.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--user", *_KINDS]
        self.enter.append("--preserve-credentials")
        self.run(f"hostname {name}", f"mount --bind {hosts} /etc/hosts", "ip link set lo up")

    def run(self, *commands):
        for command in commands:
            subprocess.run([*self.enter, *command.split()], check=True, timeout=30)

    def start(self, *arguments, program=TILEWIRE):
        unset = ["env", "--unset=GLOO_SOCKET_IFNAME"]
        return started(*arguments, program=[*self.enter, *unset, *program])


@contextmanager
def two_machines(folder):
    """At 10.1.0.1 and 10.1.0.2. As on Debian and Ubuntu, each knows its own name as 127.0.1.1."""
    require_namespaces(_AS_ROOT)
    (folder / "first").write_text("127.0.1.1 first\n")
    (folder / "second").write_text("127.0.1.1 second\n10.1.0.1 first\n")
    with ExitStack() as stack:
        first = Machine("first", folder / "first", _AS_ROOT, stack)
        second = Machine("second", folder / "second", [*first.enter, *_UNSHARE], stack)
        # The link that is listed first leads nowhere, like Docker's bridge.
        for link in "decoy", "wire":
            first.run(f"ip link add {link} type veth peer name {link} netns {second.pid}")
        for number, machine in enumerate((first, second), 1):
            machine.run(
                f"ip address add 10.9.{number}.1/24 dev decoy",
                f"ip address add 10.1.0.{number}/24 dev wire",
                "ip link set decoy up",
                "ip link set wire up",
            )
        yield first, second
