"""A real Kubernetes control plane on loopback, and helm and kubectl pointed at it."""

import json
import os
import secrets
import shutil
import ssl
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import trustme
import yaml

from tests.support.fleet import free_port
from tests.support.processes import DEADLINE, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "chart"
_CONTROLLERS = "deployment,replicaset,job,garbagecollector,serviceaccount,disruption"


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


def run(*command, check=True, **options):
    result = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, timeout=DEADLINE, **options
    )
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def template(values, *flags, name="tw", **options):
    require("helm")
    flags = [*flags, "--values=-", "--kube-version=1.34.0"]
    return run("helm", "template", name, CHART, *flags, input=json.dumps(values), **options)


def rendered(values, *flags, **options):
    return [*filter(None, yaml.safe_load_all(template(values, *flags, **options).stdout))]


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]


def pod_templates(objects):
    groups = [each["spec"]["leaderWorkerTemplate"] for each in of_kind(objects, "LeaderWorkerSet")]
    return [
        *(each["spec"]["template"] for each in of_kind(objects, "Deployment")),
        *(group[role] for group in groups for role in ("leaderTemplate", "workerTemplate")),
    ]


@contextmanager
def daemon(folder, *command):
    with (folder / f"{command[0]}.log").open("w") as log:
        process = subprocess.Popen([*map(str, command)], stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait(DEADLINE)


class Cluster:
    def __init__(self, folder):
        self.folder, self.port, self.token = folder, free_port(), secrets.token_hex()
        self.url, self.authority = f"https://127.0.0.1:{self.port}", trustme.CA()
        self.authority.configure_trust(context := ssl.create_default_context())
        self._context = context
        self.config = self.write_config(folder / "admin.json", self.token, "default")

    def write_config(self, path, token, namespace):
        self.authority.cert_pem.write_to_path(ca := path.with_name("ca.pem"))
        parts = {
            "cluster": {"server": self.url, "certificate-authority": ca.name},
            "user": {"token": token},
            "context": {"cluster": "test", "user": "test", "namespace": namespace},
        }
        config = {f"{name}s": [{"name": "test", name: part}] for name, part in parts.items()}
        path.write_text(json.dumps(config | {"current-context": "test"}))
        path.chmod(0o600)
        return path

    def call(self, path, body=None, method=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": f"application/{kind}"}
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        with urllib.request.urlopen(request, timeout=DEADLINE, context=self._context) as response:
            return json.load(response)

    def run(self, *command, **options):
        own = {"KUBECONFIG": str(self.config), "KUBECACHEDIR": str(self.folder / "cache")}
        return run(*command, env=os.environ | own, **options)

    def namespace(self, level="restricted"):
        name = f"test-{secrets.token_hex(4)}"
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        self.call("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        self.wait_for(f"/api/v1/namespaces/{name}/serviceaccounts/default")
        return name

    def create(self, namespace, objects, *flags, **options):
        strictly = ["--validate=strict", "--warnings-as-errors", "--filename=-", *flags]
        text = yaml.safe_dump_all(objects)
        return self.run("kubectl", "create", "-n", namespace, *strictly, input=text, **options)

    def wait_for(self, path):
        def answer():
            with suppress(OSError):
                return self.call(path)

        return wait_until(answer, path)


@contextmanager
def control_plane(folder):
    require("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm")
    cluster, etcd = Cluster(folder), f"http://127.0.0.1:{free_port()}"
    identity = cluster.authority.issue_cert("127.0.0.1")
    identity.private_key_and_cert_chain_pem.write_to_path(pem := folder / "server.pem")
    (folder / "tokens").write_text(f"{cluster.token},admin,1,system:masters\n")
    with ExitStack() as stack:

        def start(program, **flags):
            words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
            stack.enter_context(daemon(folder, program, *words))

        start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=f"http://127.0.0.1:{free_port()}",
        )
        start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=cluster.port,
            tls_cert_file=pem,
            tls_private_key_file=pem,
            token_auth_file=folder / "tokens",
            authorization_mode="RBAC",
            service_cluster_ip_range="10.96.0.0/16",
            service_account_issuer=cluster.url,
            service_account_key_file=pem,
            service_account_signing_key_file=pem,
        )
        cluster.wait_for("/api/v1/namespaces/default")
        start(
            "kube-controller-manager",
            kubeconfig=cluster.config,
            controllers=_CONTROLLERS,
            leader_elect="false",
            secure_port=0,
        )
        yield cluster
