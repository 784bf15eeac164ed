"""Looking at a running fleet from outside."""

import atexit
import json
import socket
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import DEADLINE, wait_until


def free_port():
    """It stays bound, so Linux gives it to nobody who asks for port 0, yet a server can take it."""
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def get(url, key=None, context=None):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {key}"} if key else {})
    with urllib.request.urlopen(request, timeout=DEADLINE, context=context) as response:
        return response.read().decode()


def metric(text, name, **labels):
    families = text_string_to_metric_families(text)
    samples = [s for family in families for s in family.samples if s.name == name]
    assert samples, f"there is no {name}"
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


def wait_for_replicas(url, encoders, decoders, **access):
    """Until just so many are ready, and each decoder reaches each encoder."""

    def settled():
        replicas = json.loads(get(f"{url}/status", **access))["replicas"]
        loads = [replica["load"] for replica in replicas if replica["state"] == "ready"]
        reach = [load["reachable_encoders"] for load in loads if "requests" in load]
        return (len(loads), reach) == (encoders + decoders, [encoders] * decoders)

    wait_until(settled, f"{encoders} encoders and {decoders} decoders")
