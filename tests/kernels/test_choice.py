"""Which dtype and which build of the kernels each CPU gets."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support.builds import LIBRARIES
from tilewire_kernels import choice
from tilewire_kernels.native import library


@pytest.mark.parametrize(
    ("asked", "attention", "bfloat16", "vnni", "expected"),
    [
        ("auto", "auto", False, True, "int16 and float32 on"),
        ("auto", "auto", True, True, "bfloat16 on"),
        ("auto", "auto", False, False, "float32 on"),
        ("auto", "reference", False, True, "float32 on"),
        ("float32", "auto", False, True, "float32 on"),
        ("int16", "auto", True, False, "int16 and float32 on"),
    ],
)
def test_int16_is_chosen_only_where_it_is_fastest_or_asked_for(
    monkeypatch, asked, attention, bfloat16, vnni, expected
):
    library = SimpleNamespace(name="some", has_vnni=vnni, squeezes=False)
    monkeypatch.setattr(choice, "runnable_libraries", lambda: [library])
    monkeypatch.setattr(choice, "has_bfloat16_instructions", lambda: bfloat16)
    assert str(choice.choose_kernels(asked, attention=attention)).startswith(expected)


@pytest.mark.parametrize(
    ("crosses", "options", "expected"),
    [
        (True, {"for_tower": True}, "int16 and float32 on"),
        (True, {}, "bfloat16 on"),
        (False, {"for_tower": True}, "bfloat16 on"),
        (True, {"for_tower": True, "quantization": "int8"}, "int16 and float32 on"),
        (True, {"for_tower": True, "attention": "reference"}, "bfloat16 on"),
    ],
)
def test_int16_beats_bfloat16_only_in_a_tower_with_crossed_sums(
    monkeypatch, crosses, options, expected
):
    library = SimpleNamespace(name="some", has_vnni=True, crosses=crosses, squeezes=False)
    monkeypatch.setattr(choice, "runnable_libraries", lambda: [library])
    monkeypatch.setattr(choice, "has_bfloat16_instructions", lambda: True)
    assert str(choice.choose_kernels("auto", **options)).startswith(expected)


@pytest.mark.parametrize(
    ("build", "for_tower", "expected"),
    [
        ("avx512", True, "int16 and float32 on"),
        ("avx2", True, "int16 and float32 on"),
        ("avx512", False, "float32 on"),
        ("baseline", True, "float32 on"),
    ],
)
def test_without_vnni_only_a_tower_on_wide_vectors_gets_int16(
    monkeypatch, build, for_tower, expected
):
    library = SimpleNamespace(name=build, has_vnni=False)
    monkeypatch.setattr(choice, "runnable_libraries", lambda: [library])
    monkeypatch.setattr(choice, "has_bfloat16_instructions", bool)
    assert str(choice.choose_kernels("auto", for_tower=for_tower)).startswith(expected)


@pytest.mark.skipif("avx512_bf16" not in LIBRARIES, reason="needs AVX-512 with bfloat16")
def test_each_cpu_with_bfloat16_gets_the_build_that_is_tuned_for_it():
    cpu = Path("/proc/cpuinfo").read_text()
    on_amd = "avx512_zen4" if "cpu family\t: 25\n" in cpu else "avx512_zen5"
    assert next(iter(LIBRARIES)) == (on_amd if "AuthenticAMD" in cpu else "avx512_bf16")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((torch.device("cuda"),), "only on CPUs"),
        ((None, "reference"), "--attention-backend"),
        ((), "C\\+\\+ compiler"),
    ],
)
def test_int16_is_refused_where_it_cannot_run(monkeypatch, arguments, cause):
    monkeypatch.setattr(choice, "runnable_libraries", list)
    with pytest.raises(choice.UnavailableError, match=f"--dtype int16 .*{cause}"):
        choice.choose_kernels("int16", *arguments)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("bfloat16", torch.device("cuda")), "only on CPUs"),
        (("float16",), "float16"),
        (("auto", None, "reference"), "--attention-backend"),
        (("auto",), "C\\+\\+ compiler"),
    ],
)
def test_int8_is_refused_where_it_cannot_run(monkeypatch, arguments, cause):
    monkeypatch.setattr(choice, "runnable_libraries", list)
    with pytest.raises(choice.UnavailableError, match=cause):
        choice.choose_kernels(*arguments, quantization="int8")


@pytest.mark.parametrize("vnni", [False, True])
def test_int8_warns_where_it_slows_a_tower(monkeypatch, caplog, vnni):
    library = SimpleNamespace(name="some", has_vnni=vnni, squeezes=False)
    monkeypatch.setattr(choice, "runnable_libraries", lambda: [library])
    choice.choose_kernels("float32", quantization="int8", for_tower=True)
    assert ("images take longer" in caplog.text) != vnni


@pytest.mark.skipif(not library.runnable_libraries(), reason="the native kernels are not built")
def test_a_build_from_other_sources_is_not_used(monkeypatch, caplog):
    find, current = library.runnable_libraries.__wrapped__, library.checksum()
    monkeypatch.setattr(library, "checksum", lambda: 0)  # an install without headers
    assert (len(find()), caplog.text) == (len(library.runnable_libraries()), "")
    monkeypatch.setattr(library, "checksum", lambda: current + 1)
    assert find() == []
    assert "built from other sources" in caplog.text
