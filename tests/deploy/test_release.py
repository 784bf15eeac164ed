"""`helm upgrade --install` on a real control plane, with the pods as local processes."""

import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import trustme

from tests.support.chats import CHATS, QUESTION, ROCKET
from tests.support.cluster import of_kind, rendered
from tests.support.fleet import free_port
from tests.support.processes import wait_until
from tests.support.reference import Reference
from tests.support.release import TINY, empty_release
from tests.support.tiny import write_smolvlm

COMPONENT, REVISION = "app.kubernetes.io/component", "tilewire/revision"


def answer_of(reference):
    tokens = reference.answer(CHATS["one image"]).tokens[:8]
    return reference.processor.decode(tokens, skip_special_tokens=True)


def test_with_all_secrets_and_a_decoder_on_two_nodes_an_image_is_answered(
    cluster, tmp_path, tiny, reference
):
    authority = trustme.CA()
    authority.configure_trust(trust := ssl.create_default_context())
    secrets = {"hubToken": "hub", "apiKeys": "keys", "tls": "door", "tierTls": "tier"}
    decoder = TINY["decoder"] | {"tensorParallelSize": 2, "nodes": 2}
    values = TINY | {"secrets": secrets, "decoder": decoder}

    def certificate(*names):
        issued = authority.issue_cert(*names)
        pems = issued.cert_chain_pems[0], issued.private_key_pem, authority.cert_pem
        return {
            k: v.bytes().decode()
            for k, v in zip(("tls.crt", "tls.key", "ca.crt"), pems, strict=True)
        }

    with empty_release(cluster, tmp_path, first=tiny) as release:
        prefix = f"/api/v1/namespaces/{release.namespace}"
        for name, data in {
            "hub": {"token": "hf_none"},
            "keys": {"keys": "s3cret\n"},
            "door": certificate(*(f"{release.node.network}.{host}" for host in range(1, 9))),
            "tier": certificate("tilewire"),
        }.items():
            cluster.call(f"{prefix}/secrets", {"metadata": {"name": name}, "stringData": data})
        release.upgrade(values=values)

        # What the LeaderWorkerSet controller would do.
        (group,) = of_kind(
            rendered(values, "-n", release.namespace, name=release.name), "LeaderWorkerSet"
        )
        own = {
            "LWS_LEADER_ADDRESS": "127.0.0.1",
            "MASTER_PORT": free_port(),
        }
        for index, role in enumerate(("leaderTemplate", "workerTemplate")):
            pod = group["spec"]["leaderWorkerTemplate"][role]
            pod["metadata"]["name"] = f"group-{index}"
            for name, value in (own | {"LWS_WORKER_INDEX": index}).items():
                pod["spec"]["containers"][0]["env"].insert(0, {"name": name, "value": str(value)})
            cluster.call(f"{prefix}/pods", pod)

        release.wait_until_served()
        assert release.ask(ROCKET, QUESTION, key="s3cret", trust=trust) == answer_of(reference)
        with pytest.raises(openai.AuthenticationError):
            release.ask(ROCKET, QUESTION, trust=trust)
        assert [pod.passes("livenessProbe") for pod in release.node.pods.values()] == [True] * 4


@pytest.mark.timeout(600)
def test_the_service_answers_all_through_a_change_of_model(cluster, tmp_path, tiny, reference):
    second = write_smolvlm(tmp_path / "second", seed=1)  # the same shapes, so tiers could be mixed
    old, new = answer_of(reference), answer_of(Reference(second))
    assert old != new
    scaled = "--set=monitoring.enabled=true,autoscaling.mode=keda,autoscaling.prometheus=http://p"
    kinds = "deployments,services,pdb,hpa,scaledobjects"

    with empty_release(cluster, tmp_path, first=tiny, second=second) as release:
        node, answers, done = release.node, [], threading.Event()
        release.upgrade(scaled)
        release.wait_until_served()
        before, old_pods = release.names(kinds), [*node.pods.values()]

        def keep_asking():
            while not done.wait(0.3):
                answers.append(release.ask(ROCKET, QUESTION, cache_salt=str(len(answers))))

        def wait_for(condition, what):
            wait_until(lambda: (asking.done() and asking.result()) or condition(), what)

        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(keep_asking)
            try:
                renamed = release.upgrade(
                    scaled, "--set=model.name=/models/second,servedModelName=", check=False
                )
                assert 'clients ask for the model "tiny"' in renamed.stderr

                release.upgrade(scaled, "--set=model.name=/models/misspelt")
                wait_for(lambda: sum(bool(p.status) for p in node.pods.values()) >= 3, "failures")

                # With its encoder late, the new gateway could answer text, but must get nothing.
                node.holds_back = lambda labels: labels[COMPONENT] == "encoder"
                with ThreadPoolExecutor(1) as helm:
                    flags = "--set=model.name=/models/second", "--wait"
                    upgrading = helm.submit(release.upgrade, scaled, *flags)

                    def new_gateways():
                        pods = {*node.pods.values()} - {*old_pods}
                        gateways = [pod for pod in pods if pod.labels[COMPONENT] == "gateway"]
                        return [pod for pod in gateways if pod.passes("readinessProbe")]

                    wait_for(new_gateways, "the new decoder")
                    assert not new_gateways()[0].passes("startupProbe")
                    assert {*answers} == {old}
                    node.holds_back = lambda _labels: False
                    upgrading.result()

                wait_for(lambda: all(pod.has_ended for pod in old_pods), "the old pods to end")
                count = len(answers)
                wait_for(lambda: len(answers) > count + 3, "more answers")
            finally:
                done.set()
            asking.result()

        assert ({*answers}, answers[-3:]) == ({old, new}, [new] * 3)
        assert [pod.status for pod in old_pods] == [0, 0, 0]
        first, last = old_pods[0].labels[REVISION], release.gateway().labels[REVISION]
        after = sorted(name.replace(first, last) for name in before)
        assert sorted(release.names(kinds)) == after

        release.upgrade(scaled, "--set=model.name=/models/second")
        assert sorted(release.names(f"{kinds},jobs,roles")) == after


def as_a_tenant(cluster, namespace):
    """Helm's flag for a user with no rights over KEDA's objects or LeaderWorkerSets."""
    verbs = ["get", "list", "watch", "create", "update", "patch", "delete"]
    groups = ["", "autoscaling", "batch", "policy", "networking.k8s.io", "monitoring.coreos.com"]
    rules = [
        {"apiGroups": [*groups, "rbac.authorization.k8s.io"], "resources": ["*"], "verbs": verbs},
        {"apiGroups": ["apps"], "resources": ["deployments", "replicasets"], "verbs": verbs},
    ]
    roles = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/roles"
    cluster.call(roles, {"metadata": {"name": "tenant"}, "rules": rules})
    kubectl = "kubectl", "-n", namespace
    cluster.run(*kubectl, "create", "rolebinding", "tenant", "--role=tenant", "--user=tenant")
    question = *kubectl, "auth", "can-i", "list", "secrets", "--as=tenant"
    wait_until(lambda: not cluster.run(*question, check=False).returncode, "the tenant's rights")
    return "--kube-as-user=tenant"


def test_a_tenants_new_revision_starts_at_the_size_that_the_old_one_has_grown_to(cluster, tmp_path):
    with empty_release(cluster, tmp_path) as release:
        release.node.holds_back = lambda _labels: True
        scaled = "--set=monitoring.enabled=true,autoscaling.mode=hpa"
        release.upgrade(scaled, tenant := as_a_tenant(cluster, release.namespace))
        prefix = f"/apis/apps/v1/namespaces/{release.namespace}/deployments"
        decoder, _, gateway = (name.partition("/")[2] for name in release.names("deployments"))
        cluster.call(f"{prefix}/{decoder}/scale", {"spec": {"replicas": 5}}, "PATCH")
        pods = f"/api/v1/namespaces/{release.namespace}/pods"
        (pod,) = wait_until(
            lambda: [name for name in release.names("pods") if gateway in name], "a gateway"
        )
        ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        cluster.call(f"{pods}/{pod.removeprefix('pod/')}/status", {"status": ready}, "PATCH")
        wait_until(lambda: cluster.call(f"{prefix}/{gateway}")["status"].get("readyReplicas"), "it")

        for _ in range(2):
            release.upgrade(scaled, tenant, "--set=model.name=/models/second")
            sizes = [each["spec"]["replicas"] for each in cluster.call(prefix)["items"]]
            assert sizes == [5, 5, 1, 1, 1, 1]
