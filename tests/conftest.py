import os
import signal

# gRPC's fork handlers log noise into the children that the tests start.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
os.environ["TILEWIRE_DEVICE"] = "cpu"  # the tests that are for a GPU ask for it

import pytest
import torch
from hypothesis import settings

import tests.support.device  # noqa: F401 (it must come before Triton)
from tests.support.internvl import InternVl
from tests.support.processes import serve
from tests.support.reference import Reference
from tests.support.tiny import write_smolvlm

# A shell's background job ignores Ctrl-C, and so would the children that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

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


@pytest.fixture
def set_threads():
    """torch's count, until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
