"""Stands in for a scheduler, a kubelet and DNS: runs a cluster's pods as local processes.

bubblewrap gives each its user, its read-only root and its volumes at their real paths. There are
no images, so commands come from this environment. Each pod has a loopback address of its own,
which takes the place of 0.0.0.0.
"""

import base64
import os
import random
import re
import shutil
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from urllib.error import HTTPError

import psutil
import pytest

from tests.support.cluster import DEPLOY, require, run
from tests.support.processes import DEADLINE

_TICK_SECONDS = 0.25
_SANDBOX = ["bwrap", "--unshare-user", "--unshare-ipc", "--die-with-parent"]
_INHERITED = ("PATH", "PYTHONPATH", "GRPC_ENABLE_FORK_SUPPORT")


class Pod:
    def __init__(self, node, manifest, address):
        self.node, self.manifest, self.address = node, manifest, address
        self.name, self.namespace = (manifest["metadata"][key] for key in ("name", "namespace"))
        self.labels, self.spec = manifest["metadata"]["labels"], manifest["spec"]
        self.path = f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"
        self.folder = node.folder / self.name
        self.folder.mkdir()
        self.is_ready, self.has_ended, self.status = False, False, None
        self.deleted = threading.Event()

    def port(self, name):
        ports = self.spec["containers"][0]["ports"]
        return next(port["containerPort"] for port in ports if port["name"] == name)

    def passes(self, probe):
        if not (get := self.spec["containers"][0].get(probe, {}).get("httpGet")):
            return True
        with suppress(OSError):
            url = f"http://{self.address}:{self.port(get['port'])}{get['path']}"
            with urllib.request.urlopen(url, timeout=10):
                return True
        return False

    def live(self):
        """Nothing is restarted: a container that ends stays so."""
        binding = {"metadata": {"name": self.name}, "target": {"name": "local"}}
        try:
            self.node.cluster.call(f"{self.path}/binding", binding)
        except HTTPError:  # deleted meanwhile
            return
        for container in [*self.spec.get("initContainers", ()), *self.spec["containers"]]:
            if not (self.status or self.deleted.is_set()):
                self.status = self._run(container)
        self.has_ended = True
        ending = "Failed" if self.status else "Succeeded"
        self._report(False, "Running" if self.spec["restartPolicy"] == "Always" else ending)
        self.deleted.wait()
        with suppress(OSError):
            self.node.cluster.call(f"{self.path}?gracePeriodSeconds=0", method="DELETE")

    def _run(self, container):
        variables = {each["name"]: self._value(each) for each in container.get("env", ())}
        words = [
            re.sub(r"\$(?:\$|\((\w+)\))", lambda m: variables[m[1]] if m[1] else "$", word)
            for word in [*container["command"], *container.get("args", ())]
        ]
        words = [word.replace("=0.0.0.0", f"={self.address}") for word in words]
        variables |= {name: os.environ[name] for name in _INHERITED if name in os.environ}
        variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
        if self.spec.get("automountServiceAccountToken", True):
            variables["KUBECONFIG"] = "/account/config"
        with (self.folder / "log").open("a") as log:
            command = [*_SANDBOX, *self._isolation(container), *words]
            process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
        has_started = False
        while process.poll() is None and not self.deleted.wait(_TICK_SECONDS):
            has_started = has_started or self.passes("startupProbe")
            if self.is_ready != (is_ready := has_started and self.passes("readinessProbe")):
                self._report(is_ready, "Running")
        self.is_ready = False
        if process.poll() is None:
            self._stop(process, container)
        return process.wait(DEADLINE)

    def _stop(self, process, container):
        pause = container.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
        if not self.node.closing.wait(pause):
            psutil.Process(process.pid).children()[0].terminate()
            deadline = time.monotonic() + self.spec["terminationGracePeriodSeconds"] - pause
            while process.poll() is None and time.monotonic() < deadline:
                if self.node.closing.wait(_TICK_SECONDS):
                    break
        process.kill()

    def _isolation(self, container):
        mounts = {each["mountPath"]: each["name"] for each in container["volumeMounts"]}
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        flags = ["--uid", self.spec["securityContext"]["runAsUser"], "--dev", "/dev"]
        for path in {*map(str, Path("/").iterdir())} - {"/dev", "/models", "/tmp"}:
            flags += ["--ro-bind-try", path, path]
        for path, name in mounts.items():
            if "projected" in volumes[name]:
                flags += ["--ro-bind", self._account(), "/account"]
            else:
                flags += ["--bind", self._volume(volumes[name]), path]
        programs = Path(shutil.which("kubectl")).resolve().parents[1]
        for path in sys.prefix, DEPLOY.parent, programs:  # which may lie under /tmp
            flags += ["--ro-bind", path, path]
        for name in "hosts", "nsswitch.conf":
            flags += ["--ro-bind", self.node.folder / name, f"/etc/{name}"]
        if container["securityContext"]["readOnlyRootFilesystem"]:
            flags += ["--remount-ro", "/"]
        return [*map(str, flags), "--chdir", "/"]

    def _volume(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            return self.node.folder / claim["claimName"]
        (folder := self.folder / volume["name"]).mkdir(exist_ok=True)
        if secret := volume.get("secret"):
            for key, content in self._secret(secret["secretName"]).items():
                (folder / key).write_bytes(content)
        return folder

    def _account(self):
        (folder := self.folder / "account").mkdir(exist_ok=True)
        account = (
            f"/api/v1/namespaces/{self.namespace}/serviceaccounts/{self.spec['serviceAccountName']}"
        )
        token = self.node.cluster.call(f"{account}/token", {"spec": {}})["status"]["token"]
        self.node.cluster.write_config(folder / "config", token, self.namespace)
        return folder

    def _secret(self, name):
        secret = self.node.cluster.call(f"/api/v1/namespaces/{self.namespace}/secrets/{name}")
        return {key: base64.b64decode(value) for key, value in secret["data"].items()}

    def _value(self, variable):
        if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
            return self._secret(reference["name"])[reference["key"]].decode()
        return variable["value"]

    def _report(self, is_ready, phase):
        since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        ready = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": since}
        with suppress(OSError):
            status = {"phase": phase, "conditions": [ready]}
            self.node.cluster.call(f"{self.path}/status", {"status": status}, "PATCH")
        self.is_ready = is_ready


class Node:
    def __init__(self, cluster, namespace, folder):
        self.cluster, self.namespace, self.folder = cluster, namespace, folder
        self.pods, self.closing = {}, threading.Event()
        self.holds_back = lambda _labels: False  # such pods stay pending
        self.network = f"127.{random.randrange(1, 255)}.{random.randrange(255)}"
        self._addresses = (f"{self.network}.{host}" for host in count(1))
        self._services = []
        (folder / "hosts").touch()
        (folder / "nsswitch.conf").write_text("hosts: files\n")

    def behind(self, service):
        """The pods that a Service sends to."""
        spec = next((s["spec"] for s in self._services if s["metadata"]["name"] == service), None)
        return [
            pod
            for pod in [*self.pods.values()]
            if spec and spec["selector"].items() <= pod.labels.items() and not pod.has_ended
            if pod.is_ready or spec.get("publishNotReadyAddresses")
        ]

    def watch(self, threads):
        lives, prefix = [], f"/api/v1/namespaces/{self.namespace}"
        while not self.closing.wait(_TICK_SECONDS):
            self._services = self.cluster.call(f"{prefix}/services")["items"]
            for manifest in self.cluster.call(f"{prefix}/pods")["items"]:
                metadata = manifest["metadata"]
                if metadata["name"] not in self.pods and not self.holds_back(metadata["labels"]):
                    pod = self.pods[metadata["name"]] = Pod(self, manifest, next(self._addresses))
                    lives.append(threads.submit(pod.live))
                if metadata["name"] in self.pods and metadata.get("deletionTimestamp"):
                    self.pods[metadata["name"]].deleted.set()
            self._publish()
            for life in lives:
                if life.done():
                    life.result()

    def _publish(self):
        headless = [
            s["metadata"]["name"] for s in self._services if s["spec"]["clusterIP"] == "None"
        ]
        lines = [
            f"{p.address} {name}.{self.namespace}" for name in headless for p in self.behind(name)
        ]
        with (self.folder / "hosts").open("r+") as hosts:  # in place, as the pods have it mounted
            hosts.write("\n".join(["127.0.0.1 localhost", *lines, ""]).ljust(4096))


@contextmanager
def running_node(cluster, namespace, folder):
    require("bwrap")
    if run(*_SANDBOX, "--ro-bind", "/", "/", "true", check=False).returncode:
        pytest.skip("needs user namespaces")
    node = Node(cluster, namespace, folder)
    with ThreadPoolExecutor(64) as threads:
        watching = threads.submit(node.watch, threads)
        try:
            yield node
        finally:
            node.closing.set()
            watching.exception()  # waits for it
            for pod in node.pods.values():
                pod.deleted.set()
                for log in pod.folder.glob("log"):
                    print(pod.name, log.read_text()[-2000:], sep="\n")
            watching.result()
