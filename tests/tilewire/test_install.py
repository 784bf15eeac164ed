"""The package as users get it: built from a source archive, and run outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.chats import CHATS, PHOTOS, QUESTION
from tests.support.processes import tilewire

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    source = tmp_path_factory.mktemp("source") / "tilewire"
    ignored = shutil.ignore_patterns(".*", "*.so", "build", "*.egg-info", "__pycache__")
    shutil.copytree(CHECKOUT, source, ignore=ignored)
    build = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    return next(source.glob("dist/*.tar.gz"))


@pytest.mark.timeout(900)  # it compiles every build of the kernels
@pytest.mark.parametrize("compiler", [True, False])
def test_an_install_answers_with_or_without_a_compiler(
    archive, tiny, reference, tmp_path, compiler
):
    if compiler and not shutil.which("c++"):
        pytest.skip("no compiler")
    site = tmp_path / "site"
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", site, archive],
        env=os.environ | ({} if compiler else {"CC": "false", "CXX": "false"}),
        check=True,
        capture_output=True,
    )
    arguments = ["--image", PHOTOS / "rocket.jpg", "--max-tokens=8", "--dtype=float32"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    result = tilewire("run", tiny, QUESTION, *arguments, cwd=tmp_path, env=environment)

    expected = reference.answer(CHATS["one image"]).tokens[:8]
    assert (
        result.stdout.strip()
        == reference.processor.decode(expected, skip_special_tokens=True).strip()
    )
    assert ("native kernels are not built" not in result.stderr) == compiler
    assert bool(list(site.glob("tilewire_kernels/native/*.so"))) == compiler
