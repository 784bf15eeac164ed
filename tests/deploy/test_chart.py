"""What the chart renders, against the command line and a real API server."""

import json
import os
import re
import tomllib
from unittest import mock

import pytest
import yaml

from tests.support.cluster import (
    CHART,
    DEPLOY,
    of_kind,
    pod_templates,
    rendered,
    require,
    run,
    template,
)
from tilewire.cli.main import main
from tilewire.serving.replicas import PROTOCOL_VERSION

NAMED = {"model": {"name": "OpenGVLab/InternVL3-8B"}}
TIERS = ("gateway", "encoder", "decoder")


def example(*names):
    return [f"--values={DEPLOY / 'examples' / name}.yaml" for name in names]


TWO_NODES = example("internvl2.5-78b", "two-nodes")
EXAMPLES = {
    "only a name": ["--set=model.name=OpenGVLab/InternVL3-8B"],
    **{name: example(name) for name in ("cpu-demo", "internvl3-8b", "internvl2.5-78b")},
    "two nodes": [*TWO_NODES, "--set=decoder.infiniband=false"],
}


def containers(objects):
    found = [pod["spec"]["containers"][0] for pod in pod_templates(objects)]
    return {container["name"]: container for container in found}


def pods(objects):
    """Only a pod is refused by its namespace's level; a workload is merely warned."""
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"pod-{i}"}, "spec": pod["spec"]}
        for i, pod in enumerate(pod_templates(objects))
    ]


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_api_server_accepts_each_example_at_the_restricted_level(cluster, name):
    objects = rendered({}, *EXAMPLES[name], "-n", namespace := cluster.namespace())
    created = cluster.create(namespace, [*objects, *pods(objects)]).stdout
    assert created.count(" created") == len(objects) + len(pods(objects))


def test_infiniband_needs_the_privileged_level(cluster):
    objects = rendered({}, *TWO_NODES)
    refused = cluster.create(cluster.namespace(), pods(objects), check=False)
    assert (refused.stdout.count(" created"), refused.stderr.count("IPC_LOCK")) == (2, 2)
    cluster.create(cluster.namespace("privileged"), [*objects, *pods(objects)])


@pytest.mark.skipif(os.geteuid(), reason="needs root")
def test_with_infiniband_the_decoder_is_not_root_and_may_lock_memory():
    require("setpriv")
    decoder = containers(rendered({}, *TWO_NODES))["decoder"]
    granted = ",+".join(["-all", *decoder["securityContext"]["capabilities"]["add"]]).lower()
    runtime = ["setpriv", "--no-new-privs", f"--bounding-set={granted}"]
    status = run(*runtime, *decoder["command"][:-1], "cat", "/proc/self/status").stdout
    assert re.search(r"Uid:(\s10001){4}", status)
    assert re.search(r"CapEff:\s0+4000\n", status)  # IPC_LOCK alone


@pytest.mark.parametrize(
    "kind", ["ScaledObject", "LeaderWorkerSet", "ServiceMonitor", "PrometheusRule"]
)
def test_custom_resources_meet_their_projects_schemas(cluster, real_definitions, kind):
    if kind not in real_definitions:
        pytest.skip(f"CRD_FOLDER has no definition of {kind}")
    keda = {"autoscaling": {"mode": "keda", "prometheus": "http://prometheus:9090"}}
    objects = of_kind(rendered(keda, *TWO_NODES), kind)
    cluster.create(cluster.namespace(), objects)
    objects[0]["spec"]["misspelt"] = 1
    assert "unknown field" in cluster.create(cluster.namespace(), objects, check=False).stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.name=", "name the model"),
        ("model.name=InternVL3-8B", "model/name"),
        ("model.name=/models/mine", "set modelCache.claim"),
        ("decoder.tensorParalelSize=2", "tensorParalelSize"),
        ("decoder.tensorParallelSize=0", "tensorParallelSize"),
        ("decoder.nodes=3,decoder.tensorParallelSize=8", r"nodes \(3\) must divide"),
        ("decoder.flags.max-model-length=9", "max-model-length"),
        ("decoder.flags.tensor-parallel-size=2", "tensor-parallel-size"),
        ("gateway.flags.api-key=secret", "api-key"),
        ("encoder.device=gpu", "device"),
        ("encoder.resources.requests.memory=8m", "memory"),
        (r"decoder.resources.limits.nvidia\.com/gpu=2", "one GPU for each rank"),
        ("image.repository=example.com:5000/tilewire:latest", "repository"),
        ("autoscaling.mode=hpa", "monitoring.enabled"),
        ("autoscaling.mode=keda,monitoring.enabled=true", "autoscaling.prometheus"),
        ("autoscaling.mode=hpa,monitoring.enabled=true,encoder.replicas=9", "maxReplicas"),
        ("autoscaling.mode=hpa,monitoring.enabled=true,gateway.resources=null", "requests.cpu"),
        ("decoder.autoscaling.kvUsage=1.5", "kvUsage"),
        # A lone gateway would count as available before it starts, and the old ones would go.
        ("gateway.maxSurge=0", "maxSurge"),
        ("modelCache.size=1Ti,modelCache.claim=mine", "only one"),
    ],
)
def test_a_mistake_is_refused_by_name(settings, message):
    result = template(NAMED, f"--set={settings}", check=False)
    assert result.returncode
    assert re.search(message, result.stderr)


def test_every_flag_of_a_tier_is_set_by_the_chart_or_open_to_users():
    schema = json.loads((CHART / "values.schema.json").read_text())["definitions"]
    set_by_chart = containers(rendered({"model": {"lora": "/models/a"}}, *TWO_NODES))
    for tier in TIERS:
        options = [p for p in main.commands[tier].params if not getattr(p, "hidden", True)]
        known = {option.opts[0].removeprefix("--") for option in options}
        offered = {*schema[f"{tier}Flags"]["propertyNames"]["enum"]}
        used = {re.match(r"--([\w-]+)", word)[1] for word in set_by_chart[tier]["args"][2:]}
        assert offered & used == {"host", "log-format"}
        needless = {"api-key", "grpc-socket", "device-ids", "master-port", "performance-mode"}
        assert offered | used == known - needless


def test_values_reach_the_command_line_as_they_were_typed():
    flags = {
        "max-request-bytes": 100_000_000,
        "failover-timeout": 0,
        "media-fetch-timeout": 0.5,
        "disable-log-requests": True,
        "allowed-media-domains": ["a.example", "b.example"],
    }
    name = 'our "$(HOME)": #1'
    values = {"servedModelName": name, "gateway": {"flags": flags}}
    values["model"] = NAMED["model"] | {"revision": "1234567"}
    words = [w.replace("$$", "$") for w in containers(rendered(values))["gateway"]["args"]]
    with mock.patch.dict(os.environ):  # --log-format sets variables
        parsed = main.commands[words[0]].make_context("gateway", words[1:]).params
    assert [parsed[key.replace("-", "_")] for key in flags] == [
        *[*flags.values()][:-1],
        ("a.example", "b.example"),
    ]
    assert (parsed["served_model_name"], parsed["model"]) == (
        name,
        "OpenGVLab/InternVL3-8B@1234567",
    )


@pytest.mark.parametrize(
    ("resources", "threads"),
    [
        ({"requests": {"cpu": "6500m"}, "limits": {"cpu": 16}}, "3"),
        ({"requests": None, "limits": {"cpu": 16}}, "8"),
    ],
)
def test_ranks_share_the_cores_that_their_pod_is_promised(resources, threads):
    values = NAMED | {"decoder": {"tensorParallelSize": 2, "resources": resources}}
    variables = containers(rendered(values))["decoder"]["env"]
    assert {"name": "OMP_NUM_THREADS", "value": threads} in variables


def settings(values, prefix=""):
    for key, value in values.items():
        yield prefix + key, value
        if isinstance(value, dict):
            yield from settings(value, f"{prefix}{key}.")


def test_a_null_means_none_or_is_refused_by_name():
    def without_empties(objects):
        return re.sub(r"\{\}|\[\]", "null", json.dumps(objects))

    values = NAMED | {"monitoring": {"enabled": True}}
    usual = without_empties(rendered(values))
    for path, default in settings(yaml.safe_load((CHART / "values.yaml").read_text())):
        result = template(
            {},
            "--set=model.name=OpenGVLab/InternVL3-8B,monitoring.enabled=true",
            f"--set={path}=null",
            check=False,
        )
        objects = [*filter(None, yaml.load_all(result.stdout, yaml.CSafeLoader))]
        if re.search("resources|scrapers", path):
            assert objects, result.stderr
        elif default in ("", [], {}) and path != "model.name":
            assert without_empties(objects) == usual, path
        else:
            assert re.search(f"name the model|'{path.split('.')[-1]}'|is required", result.stderr)
    unset = rendered(values, "--set=decoder.flags.max-model-len=null")
    assert without_empties(unset) == usual


def test_set_takes_fractions_and_percentages():
    typed = "decoder.autoscaling.kvUsage=0.8,monitoring.slowFirstTokenSeconds=2.5"
    shares = "--set=decoder.maxSurge=25%,decoder.maxUnavailable=10%,encoder.maxSurge=0"
    objects = rendered({}, *example("internvl3-8b"), f"--set={typed}", shares)
    assert (
        of_kind(objects, "ScaledObject")[1]["spec"]["triggers"][1]["metadata"]["threshold"] == "0.8"
    )
    assert '> 2.5"' in json.dumps(of_kind(objects, "PrometheusRule"))
    assert [d["spec"]["strategy"]["rollingUpdate"] for d in of_kind(objects, "Deployment")[1:]] == [
        {"maxSurge": 0, "maxUnavailable": 1},
        {"maxSurge": "25%", "maxUnavailable": 0},
    ]
    assert of_kind(objects, "PodDisruptionBudget")[2]["spec"]["maxUnavailable"] == "10%"


def test_a_release_may_have_a_name_that_yaml_reads_as_a_boolean():
    objects = rendered({}, *example("internvl3-8b"), name="on")
    assert {each["metadata"]["name"].partition("-")[0] for each in objects} == {"on"}


def test_gpus_follow_the_ranks_and_the_grace_period_outlasts_the_drain():
    for flags, gpus in (example("internvl2.5-78b"), 8), (TWO_NODES, 4):
        objects = rendered({"timeouts": {"drain": 900}}, *flags)
        limits = {name: c["resources"].get("limits", {}) for name, c in containers(objects).items()}
        assert [limits[tier].get("nvidia.com/gpu") for tier in TIERS] == [None, 1, gpus]
        for pod in pod_templates(objects):
            assert pod["spec"]["terminationGracePeriodSeconds"] > 910
            assert pod["spec"]["enableServiceLinks"] is False


def test_network_policies_open_only_the_gateway():
    objects = rendered({}, *TWO_NODES)
    labels = [pod["metadata"]["labels"] for pod in pod_templates(objects)]

    def reaches(source, target, port):
        def picks(peer, pod):
            return (
                peer.get("podSelector", {"matchLabels": {0: 0}})["matchLabels"].items()
                <= pod.items()
            )

        (policy,) = [
            p["spec"] for p in of_kind(objects, "NetworkPolicy") if picks(p["spec"], target)
        ]
        return any(
            {"port": port} in rule.get("ports", [{"port": port}])
            and ("from" not in rule or any(picks(peer, source) for peer in rule["from"]))
            for rule in policy["ingress"]
        )

    gateway, encoder, leader, follower = labels
    ports = 8000, 50051, 9090, 29500
    opened = [(pod, port) for pod in labels for port in ports if reaches({}, pod, port)]
    assert opened == [(gateway, 8000), (gateway, 50051)]
    needed = [(gateway, encoder), (gateway, leader), (leader, encoder)]
    assert all(reaches(source, target, 50051) for source, target in needed)
    assert (reaches(follower, leader, 29500), reaches(encoder, leader, 50051)) == (True, False)


def test_the_chart_and_the_compose_file_have_the_packages_versions():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    version = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]["version"]
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values()
    assert chart["annotations"]["tilewire/protocol"] == str(PROTOCOL_VERSION)
    assert {chart["appVersion"], *(re.split("[:-]", s["image"])[1] for s in services)} == {version}
