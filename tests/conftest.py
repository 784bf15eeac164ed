import os

# gRPC's fork handlers log noise into the children that the tests start.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

import pytest
from hypothesis import settings

from tests.support.internvl import InternVl
from tests.support.processes import serve
from tests.support.reference import Reference
from tests.support.tiny import write_smolvlm

settings.register_profile("steady", derandomize=True, deadline=None, database=None)
settings.load_profile("steady")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_smolvlm(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reference(tiny):
    return Reference(tiny)


@pytest.fixture(scope="session")
def service(tiny):
    with serve(tiny, "--served-model-name=tiny", "--max-batch-tiles=4") as running:
        yield running


@pytest.fixture(scope="session")
def internvl(tmp_path_factory):
    return InternVl(tmp_path_factory.mktemp("internvl"), heads=(14, 2))


@pytest.fixture
def anyio_backend():
    return "asyncio"
