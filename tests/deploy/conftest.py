import os
from pathlib import Path

import pytest
import yaml

from tests.support.cluster import control_plane

_CUSTOM = {
    "ScaledObject": "keda.sh/v1alpha1",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
}


def _accepting_anything(kind, api):
    group, version = api.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{kind.lower()}s.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="session")
def real_definitions():
    """By kind: those of other projects' CRDs that lie in the folder CRD_FOLDER."""
    files = Path(folder).glob("*.yaml") if (folder := os.environ.get("CRD_FOLDER")) else ()
    found = [each for file in files for each in yaml.load_all(file.read_bytes(), yaml.CSafeLoader)]
    return {each["spec"]["names"]["kind"]: each for each in filter(None, found)}


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, real_definitions):
    with control_plane(tmp_path_factory.mktemp("cluster")) as running:
        for kind, api in _CUSTOM.items():
            definition = real_definitions.get(kind) or _accepting_anything(kind, api)
            running.call("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
            running.wait_for(f"/apis/{api}/{kind.lower()}s")
        yield running
