"""The chart installed on tests/support/node.py, and a client of its Service."""

import base64
import json
import random
import shutil
from contextlib import contextmanager

import openai

from tests.support.cluster import CHART
from tests.support.node import running_node
from tests.support.processes import DEADLINE, wait_until

_WORKER = {"device": "cpu", "flags": {"dtype": "float32"}, "resources": {"requests": {"cpu": 1}}}
TINY = {
    "model": {"name": "/models/first"},
    "servedModelName": "tiny",
    "modelCache": {"claim": "models"},
    "gateway": {"replicas": 1},
    "encoder": _WORKER,
    "decoder": _WORKER,
}


class Release:
    name = "tilewire"

    def __init__(self, node):
        self.node, self.cluster, self.namespace = node, node.cluster, node.namespace

    def upgrade(self, *flags, values=TINY, **options):
        flags = ["--install", "-n", self.namespace, "--values=-", "--timeout=200s", *flags]
        command = ["helm", "upgrade", self.name, CHART, *flags]
        return self.cluster.run(*command, input=json.dumps(values), **options)

    def names(self, kinds):
        return self.cluster.run(
            "kubectl", "get", kinds, "-n", self.namespace, "-oname"
        ).stdout.split()

    def gateway(self):
        return random.choice(self.node.behind(self.name))

    def wait_until_served(self):
        wait_until(lambda: self.node.behind(self.name), "a gateway")

    def ask(self, image, text, *, gateway=None, key="none", trust=None, model="tiny", **fields):
        gateway = gateway or self.gateway()
        url = f"http{'s' * bool(trust)}://{gateway.address}:{gateway.port('http')}/v1"
        content = [{"type": "text", "text": text}]
        if image:
            data = f"data:image/jpeg;base64,{base64.b64encode(image).decode()}"
            content.insert(0, {"type": "image_url", "image_url": {"url": data}})
        http = openai.DefaultHttpxClient(verify=trust or False)
        with openai.OpenAI(
            base_url=url, api_key=key, max_retries=0, timeout=DEADLINE, http_client=http
        ) as client:
            reply = client.chat.completions.create(
                model=model,
                messages=[{"role": "user", "content": content}],
                extra_body={"temperature": 0, "max_tokens": 8, "ignore_eos": True} | fields,
            )
        return reply.choices[0].message.content


@contextmanager
def empty_release(cluster, folder, **models):
    """With `models` on its volume."""
    for name, model in models.items():
        shutil.copytree(model, folder / "models" / name)
    with running_node(cluster, cluster.namespace(), folder) as node:
        yield Release(node)
