import click
import pytest

from tilewire.cli.flags import command_line, flag
from tilewire.cli.main import main
from tilewire.images import MAX_PIXELS
from tilewire.serving.rpc import MAX_REQUEST_BYTES


def parsed(name, *arguments):
    return click.Command("x", params=[flag(name)]).make_context("x", list(arguments)).params[name]


@pytest.mark.parametrize(
    ("name", "arguments", "shown"),
    [
        ("max_request_bytes", [], str(MAX_REQUEST_BYTES)),
        ("host", ["--host=[::]"], "::"),
        ("master_addr", ["--master-addr=[fd00::1]"], "fd00::1"),
        ("encoder", ["--encoder=[::1]:1", "--encoder=dns:a.b:2"], "[::1]:1 dns:a.b:2"),
        ("max_image_pixels", [], str(MAX_PIXELS)),
        ("limit_mm_per_prompt", ["--limit-mm-per-prompt=image=4,video=0"], "4"),
        ("limit_mm_per_prompt", ['--limit-mm-per-prompt={"image": {"count": 2}}'], "2"),
        ("limit_mm_per_prompt", ['--limit-mm-per-prompt={"video": 0}'], "64"),
        ("limit_mm_per_prompt", ["--limit-mm-per-prompt.image", "0"], "0"),
        (
            "allowed_media_domains",
            ["--allowed-media-domains=A.test, é.test"],
            "a.test xn--9ca.test",
        ),
        (
            "allowed_media_networks",
            ["--allowed-media-networks=10.0.0.0/8 ::1"],
            "10.0.0.0/8 ::1/128",
        ),
    ],
)
def test_flag_values_reach_the_children_unchanged(name, arguments, shown):
    value = parsed(name, *arguments)
    passed_on = command_line({name: value}, [name])
    assert " ".join(argument.partition("=")[2] for argument in passed_on) == shown
    assert parsed(name, *passed_on) == value


@pytest.mark.parametrize(
    "argument",
    [
        "--limit-mm-per-prompt=images=4",
        "--limit-mm-per-prompt=image=-1",
        "--max-request-bytes=2GiB",
        "--master-addr=first:29500",
        "--decoder=fd00::1:50051",
        "--host=",
        "--decoder=[name]:50051",
        "--allowed-media-domains=",
        "--allowed-media-domains=https://a.test",
        "--allowed-media-networks=10.0.0.1/8",
    ],
)
def test_a_bad_flag_value_is_refused(argument):
    with pytest.raises(click.BadParameter):
        parsed(argument[2:].partition("=")[0].replace("-", "_"), argument)


@pytest.mark.parametrize(
    ("command", "name"),
    [("bench", "output-json"), ("bench", "plot"), ("plan", "output-values"), ("batch", "output")],
)
@pytest.mark.parametrize(
    ("value", "words"),
    [
        *((value, "must name a file") for value in ("-", "", "absent/")),
        *((value, "cannot write") for value in ("absent/a", "dangling", "loop", "a" * 300)),
    ],
)
def test_an_output_that_cannot_be_a_file_is_refused_at_once(
    command, name, value, words, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dangling").symlink_to("absent/a")
    (tmp_path / "loop").symlink_to("loop")
    (option,) = (p for p in main.commands[command].params if f"--{name}" in p.opts)
    with pytest.raises(click.BadParameter, match=words):
        option.type.convert(value, option, None)
    assert not option.type.convert("new", option, None).exists()


def test_a_kubernetes_service_named_tilewire_sets_no_port(monkeypatch):
    monkeypatch.setenv("TILEWIRE_PORT", "tcp://10.0.0.1:9000")
    assert parsed("port") == 8000


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("TILEWIRE_PORT", "http")
    with pytest.raises(click.BadParameter) as caught:
        parsed("port")
    assert "'--port' (or TILEWIRE_PORT)" in caught.value.format_message()


@pytest.mark.parametrize("command", ["bench", "batch"])
def test_a_prompt_from_a_terminal_in_another_encoding_is_refused(command):
    option = next(each for each in main.commands[command].params if each.name == "prompt")
    assert option.type("é图") == "é图"
    with pytest.raises(click.BadParameter, match="set the terminal to UTF-8"):
        option.type("\udce9")
