"""A real Prometheus scrapes the chart's pods, and answers the chart's own queries."""

import asyncio
import json
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from urllib.parse import urlencode

import pytest

from tests.support.cluster import daemon, of_kind, rendered, require
from tests.support.fleet import free_port, get
from tests.support.processes import wait_until
from tests.support.real_shapes import write_config
from tests.support.release import TINY, empty_release
from tilewire.bench.http_door import open_http
from tilewire.bench.load import closed_loop
from tilewire.bench.trace import Target
from tilewire.bench.workload import Workload

# The chart's own thresholds. The KV cache holds 16,384 tokens.
VALUES = TINY | {
    "model": {"name": "/models/small", "loadFormat": "dummy"},
    "decoder": TINY["decoder"]
    | {"flags": {"dtype": "float32", "kv-cache-memory-bytes": "8MiB", "max-model-len": 8192}},
    "monitoring": {"enabled": True, "interval": "1s"},
    "autoscaling": {"mode": "keda", "prometheus": "http://prometheus:9090", "window": "3s"},
}


class Watched:
    def __init__(self, release, port, folder):
        self.release, self.url = release, f"http://127.0.0.1:{port}/api/v1"
        self.objects = rendered(VALUES, "-n", release.namespace, name=release.name)
        self.rules = of_kind(self.objects, "PrometheusRule")[0]["spec"]
        monitor = of_kind(self.objects, "ServiceMonitor")[0]["spec"]
        (self._endpoint,), wanted = monitor["endpoints"], monitor["selector"]["matchLabels"].items()
        services = [each["metadata"] for each in of_kind(self.objects, "Service")]
        (self._service,) = [each["name"] for each in services if wanted <= each["labels"].items()]
        self._targets = folder / "targets.json"

    def scrape_config(self):
        """What the Prometheus Operator makes of the ServiceMonitor."""
        return {
            "job_name": self._service,
            "scrape_interval": self._endpoint["interval"],
            "file_sd_configs": [{"files": [str(self._targets)], "refresh_interval": "1s"}],
        }

    def discover(self):
        """Hands Prometheus a pod of each tier, and waits until it has reached them."""
        behind = partial(self.release.node.behind, self._service)
        wait_until(lambda: sum(not pod.deleted.is_set() for pod in behind()) == 3, "the pods")
        targets = [
            {
                "targets": [f"{pod.address}:{pod.port(self._endpoint['port'])}"],
                "labels": {"namespace": pod.namespace, "service": self._service, "pod": pod.name},
            }
            for pod in behind()
            if not pod.deleted.is_set()
        ]
        self._targets.write_text(json.dumps(targets))

        def is_scraping():
            with suppress(OSError):
                return self.query("up") == [1, 1, 1]

        wait_until(is_scraping, "three targets")

    def query(self, expression):
        answer = json.loads(get(f"{self.url}/query?{urlencode({'query': expression})}"))
        return [float(series["value"][1]) for series in answer["data"]["result"]]

    def pressure(self):
        """For encoders and decoders: the replicas that KEDA would ask for."""
        return tuple(
            max(
                sum(self.query(trigger["metadata"]["query"]))
                / float(trigger["metadata"]["threshold"])
                for trigger in scaled["spec"]["triggers"]
            )
            for scaled in of_kind(self.objects, "ScaledObject")
        )

    @contextmanager
    def loaded(self, workload, clients):
        gateway, done = self.release.gateway(), threading.Event()

        async def load():
            async with open_http(Target(f"http://{gateway.address}:8000")) as door:
                questions = workload.questions(4 * clients, random.Random(0))
                asking = asyncio.create_task(closed_loop(door, questions, clients))
                await asyncio.to_thread(done.wait)
                asking.cancel()
                await asyncio.wait([asking])

        wait_until(lambda: max(self.pressure()) == 0, "quiet")
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(asyncio.run, load())
            try:
                yield
            finally:
                done.set()
            loading.result()


@pytest.fixture(scope="module")
def watched(cluster, tmp_path_factory):
    require("prometheus")
    folder, port = tmp_path_factory.mktemp("watched"), free_port()
    language = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
    language |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 1024}
    model = write_config(folder / "small", "InternVL3-1B", language, {"num_hidden_layers": 2})
    with empty_release(cluster, folder, small=model) as release:
        release.upgrade(values=VALUES)
        watched = Watched(release, port, folder)
        (folder / "rules.yaml").write_text(json.dumps(watched.rules))
        config = {"global": {"evaluation_interval": "1s"}, "rule_files": ["rules.yaml"]}
        config["scrape_configs"] = [watched.scrape_config()]
        (path := folder / "prometheus.yaml").write_text(json.dumps(config))
        flags = [f"--web.listen-address=127.0.0.1:{port}", f"--storage.tsdb.path={folder}/data"]
        with daemon(folder, "prometheus", f"--config.file={path}", *flags):
            watched.discover()
            yield watched


@pytest.mark.parametrize(
    ("workload", "clients", "pressed"),
    [
        pytest.param(Workload("Hi", 1, [((640, 480), 1)]), 16, 0, id="images"),
        pytest.param(Workload("Hi", 4000, [(None, 1)]), 32, 1, id="long answers"),
    ],
)
def test_a_load_scales_the_tier_that_it_burdens_and_not_the_other(
    watched, workload, clients, pressed
):
    seen = []

    def has_lasted():
        time.sleep(0.5)
        seen.append(watched.pressure())
        return sum(pressure[pressed] > 1 for pressure in seen) > 20

    with watched.loaded(workload, clients):
        wait_until(has_lasted, "pressure")
    assert max(pressure[1 - pressed] for pressure in seen) < 1, seen


def test_every_query_is_valid_and_names_series_that_exist(watched):
    watched.release.ask(
        Workload("", 1, [((64, 64), 1)]).questions(1, random.Random(0))[0].image, "?"
    )
    (dashboard,) = map(json.loads, of_kind(watched.objects, "ConfigMap")[0]["data"].values())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [rule["expr"] for group in watched.rules["groups"] for rule in group["rules"]]
    assert len(queries) > 25
    for query in queries:
        watched.query(query.replace("$__rate_interval", "1m"))
        selectors = re.findall(r"\w+\{[^}]*\}", query)
        assert len(selectors) == len(re.findall(r"\b(?:tilewire|process)_\w+", query)) > 0
        for selector in selectors:
            wait_until(lambda selector=selector: watched.query(selector), selector)


def test_what_a_plain_hpa_asks_for_is_recorded(watched):
    values = VALUES | {"autoscaling": {"mode": "hpa"}}
    objects = rendered(values, "-n", watched.release.namespace, name=watched.release.name)
    metrics = [
        m for hpa in of_kind(objects, "HorizontalPodAutoscaler") for m in hpa["spec"]["metrics"]
    ]
    external = [metric["external"]["metric"] for metric in metrics if "external" in metric]
    assert (len(metrics), len(external)) == (4, 3)
    for metric in external:
        labels = metric["selector"]["matchLabels"] | {"namespace": watched.release.namespace}
        selector = metric["name"] + "{" + ",".join(f'{k}="{v}"' for k, v in labels.items()) + "}"
        wait_until(lambda selector=selector: len(watched.query(selector)) == 1, selector)


def test_an_alert_lasts_just_while_the_encoders_are_gone(watched):
    def is_calm():
        return not watched.query('ALERTS{alertname!="TilewireSlowFirstToken"}')

    node = watched.release.node
    wait_until(is_calm, "calm")
    node.holds_back = lambda _labels: True
    next(pod for pod in node.pods.values() if "encoder" in pod.name).deleted.set()
    wait_until(lambda: watched.query('ALERTS{alertname="TilewireTierDown",tier="encoder"}'), "it")
    node.holds_back = lambda _labels: False
    watched.discover()
    wait_until(is_calm, "calm again")
