import asyncio
import os

import pytest

from tilewire.cli import supervisor
from tilewire.cli.children import stop
from tilewire.cli.main import main
from tilewire.errors import StartupError


@pytest.mark.anyio
@pytest.mark.parametrize("tier", ["gateway", "encoder"])
async def test_a_tier_that_hangs_at_its_start_is_given_up(monkeypatch, tmp_path, tier):
    # Every Python that starts with this on its path sleeps first.
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(3600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(supervisor, "START_SECONDS", 0.2)
    values = main.commands["serve"].make_context("serve", ["unused"]).params
    child = supervisor._Child(tier, tmp_path, values | {"grpc_socket": tmp_path / "socket"})
    await child.start()
    try:
        with pytest.raises(StartupError, match=f"the {tier} did not start within 0.2 s"):
            await asyncio.wait_for(child.ready(), 60)
    finally:
        await stop([child.process], gently=False)
