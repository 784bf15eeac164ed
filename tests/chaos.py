"""Kills, freezes, drains and adds replicas under load. `make chaos` sends 5,000 requests."""

import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.support.fleet import get, metric, wait_for_replicas
from tests.support.internvl import InternVl
from tests.support.load import CheckedLoad
from tests.support.processes import FREE_PORTS, Service, ranks_of, started

SLOTS = 3
TIMEOUTS = ["--stall-timeout=4"]
FAULTS = {
    "encoder": ["kill", "freeze", "drain"],
    "decoder": ["kill", "freeze", "drain", "kill a rank", "freeze a rank"],
}


class Tier:
    """Two replicas in any two of its slots. The first decoder always has two ranks."""

    def __init__(self, name, model, folder, stack, rng, *flags):
        self.name, self.running, self.frozen = name, {}, []
        self.addresses = [f"unix:{folder}/{name}{slot}" for slot in range(SLOTS)]
        self.flags = [f"--{name}={address}" for address in self.addresses]
        self._command = [name, model, "--dtype=float32", *TIMEOUTS, *flags]
        self._stack, self._rng, self._faults, self._pair = stack, rng, [], None
        self._leaving = []

    def replenish(self):
        self.thaw()
        while len(self.running) < 2:
            slot = self._rng.choice([s for s in range(SLOTS) if s not in self.running])
            flags = [f"--grpc-socket={self.addresses[slot].removeprefix('unix:')}"]
            if self.name == "decoder" and self._pair not in self.running.values():
                self._pair = self.running[slot] = self._start(*flags, "--tp=2")
            else:
                self.running[slot] = self._start(*flags)

    def disturb(self):
        """Every kind of fault comes once before any comes again."""
        self._faults = self._faults or self._rng.sample(FAULTS[self.name], len(FAULTS[self.name]))
        fault = self._faults.pop()
        slots = [s for s, p in self.running.items() if "rank" not in fault or p is self._pair]
        victim = self.running[slot := self._rng.choice(slots)]
        targets = [psutil.Process(victim.popen.pid), *victim.descendants()]
        if "rank" in fault:
            targets = [ranks_of(victim)[self._rng.randrange(2)]]
        if fault == "drain":
            victim.popen.terminate()
        elif "kill" in fault:
            for target in targets:
                with suppress(psutil.NoSuchProcess):
                    target.kill()
        else:
            self.frozen = targets
            for target in targets:
                target.suspend()
        if fault != "freeze":  # which it wakes from, and must then serve as before
            self._leaving.append((self.running.pop(slot), fault))
        return f"{self.name}: {fault}"

    def wait_for_the_victim(self):
        while self._leaving:
            victim, fault = self._leaving.pop()
            assert (victim.popen.wait(90) == 0) == (fault == "drain"), victim.log.read_text()

    def thaw(self):
        while self.frozen:
            with suppress(psutil.NoSuchProcess):
                self.frozen.pop().send_signal(signal.SIGCONT)

    def _start(self, *flags):
        return self._stack.enter_context(started(*self._command, *flags, quiet=True))


def chaos(model, rounds, burst, seed=0):
    """Raises if any answer fails or differs from the undisturbed one, or if anything leaks."""
    rng, faults = random.Random(seed), Counter()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        encoders = Tier("encoder", model, folder, stack, rng)
        decoders = Tier("decoder", model, folder, stack, rng, *encoders.flags, "--step-timeout=8")
        tiers = encoders, decoders
        flags = [*FREE_PORTS, *TIMEOUTS, *encoders.flags, *decoders.flags, "--disable-log-requests"]
        gateway = stack.enter_context(started("gateway", model, *flags))

        def heal():
            for tier in tiers:
                tier.wait_for_the_victim()
                tier.replenish()
            wait_for_replicas(service.url, 2, 2)

        for tier in tiers:
            tier.replenish()
        service = Service(gateway, decoders.addresses)
        heal()
        load = CheckedLoad(service)

        def disturb():
            faults.update(done := [tier.disturb() for tier in tiers])
            print(time.strftime("%X"), *done, sep="  ", flush=True)  # to read beside the logs

        for _ in range(rounds):
            try:
                load.around(disturb, burst)
            except BaseException:
                for tier in tiers:
                    tier.thaw()  # or they could not be stopped
                raise
            load.until(heal)

        service.workers = [tier.addresses[slot] for tier in tiers for slot in tier.running]
        service.wait_until_nothing_is_held()
        metrics = get(f"{service.url}/metrics")
        assert metric(metrics, "tilewire_gateway_inflight_bytes") == 0
        failovers = {t: int(metric(metrics, "tilewire_failovers_total", tier=t)) for t in FAULTS}
        return load.sent, faults, failovers


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        start, seed = time.monotonic(), int(sys.argv[1]) if sys.argv[1:] else 0
        tiny = InternVl(Path(scratch), heads=(14, 2)).original
        sent, faults, failovers = chaos(tiny, rounds=25, burst=200, seed=seed)
    print(f"{sent:,} requests in {time.monotonic() - start:.0f} s, all as undisturbed; no leak")
    print(f"faults: {dict(sorted(faults.items()))}\nfailovers: {failovers}")
