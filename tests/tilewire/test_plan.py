"""`tilewire plan` against transformers' counts, sums done by hand, and the chart."""

import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, reject
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode
from transformers import Qwen2Config, Qwen2ForCausalLM

from tests.support.cluster import of_kind, pod_templates, rendered
from tests.support.processes import tilewire
from tests.support.real_shapes import write_config
from tilewire.cli.plan import plan as command
from tilewire.model.catalog import describe
from tilewire.model.files import read_json
from tilewire.planning import costs
from tilewire.planning.hardware import GPUS
from tilewire.planning.question import PlanError, Question
from tilewire.planning.replicas import encoder_capacity
from tilewire.planning.report import report
from tilewire.planning.sizing import make_plan

MEASURED = [
    "--tiles-per-second=26",
    "--prefill-tokens-per-second=1024",
    "--decode-tokens-per-second=50",
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("configs")
    return {size: write_config(root / size, f"InternVL3-{size}") for size in ("1B", "8B", "78B")}


def planned(folder, *flags, gpu="H100", rate=100):
    words = ["model", f"--gpu={gpu}", f"--request-rate={rate}", *flags]
    values = command.make_context("plan", words).params
    del values["output_values"]
    cards = {"gpu": GPUS.get(gpu), "encoder_gpu": GPUS.get(values["encoder_gpu"] or gpu)}
    return make_plan(Question(**values | cards | {"model": describe(folder)}))


def test_weights_and_flops_are_those_of_transformers_model(folders):
    config = Qwen2Config(**read_json(folders["8B"] / "config.json")["llm_config"])
    with torch.device("meta"):
        theirs = Qwen2ForCausalLM(config)
        with FlopCounterMode(display=False) as counter:
            theirs.model(
                torch.zeros(1, 64, dtype=torch.long), attention_mask={"full_attention": None}
            )
    spec = describe(folders["8B"]).language
    assert costs.language_weights(spec) == pytest.approx(theirs.num_parameters(), rel=1e-3)
    assert costs.prefill_flops(spec, 64) == pytest.approx(counter.get_total_flops(), rel=5e-3)
    # InternViT-6B at 45 layers is published as 5.54 billion, and its projector as 172 million.
    assert costs.tower_weights(describe(folders["78B"])) == pytest.approx(5.71e9, rel=2e-3)


def test_measured_rates_give_what_sums_by_hand_do(folders):
    plan = planned(folders["8B"], *MEASURED, "--max-num-seqs=1", "--output-tokens=50", rate=10)
    assert (plan.question.tiles, plan.question.embedding_bytes) == (13, 13 * 256 * 3584 * 2)
    assert plan.apart.encoders == 7  # 2 images a second each, at 80%
    text = planned(folders["8B"], *MEASURED, "--images=0", "--text-tokens=1024").apart
    assert (text.encoders, text.decoder.prefill_seconds) == (0, pytest.approx(1))
    assert text.decoder.step_seconds(1) == pytest.approx(1 / 50, rel=0.01)
    assert "data sheet" not in report(plan)


def test_a_large_model_gets_a_size_that_fits_and_a_goal_can_raise_it(folders):
    plan = planned(folders["78B"])
    assert [decoder.fits for decoder in plan.candidates] == [False, False, True, True, True]
    assert plan.apart.decoder.ranks == 4
    assert planned(folders["78B"], "--goal-per-token-ms=15").apart.decoder.ranks == 8


def test_sharing_is_named_when_it_is_cheaper(folders):
    def says(*flags, size="8B", **options):
        return " ".join(report(planned(folders[size], *flags, **options)).split())

    assert re.search(r"takes 1 H100, .* is cheaper than the 2 of", says(rate=1))
    assert "cheaper if one L4 costs over" in says("--encoder-gpu=L4")
    assert "would not fit" in says("--tp=4", "--max-model-len=8192", size="78B", gpu="L40S")


def test_a_rate_measured_on_a_cpu_is_not_taken_for_a_cards_or_the_reverse(folders):
    on_cpus = planned(folders["8B"], "--encoder-gpu=cpu", "--tiles-per-second=1")
    assert on_cpus.sharing.gpus == planned(folders["8B"]).sharing.gpus
    assert "Sharing" not in report(planned(folders["8B"], "--encoder-gpu=L4", *MEASURED, gpu="cpu"))


def test_a_short_answers_own_prefill_is_not_time_between_its_tokens(folders):
    fleet = planned(folders["8B"], "--output-tokens=2", "--goal-per-token-ms=20", rate=0.01).apart
    assert fleet.decoder_gpus == 1
    assert fleet.token_seconds == pytest.approx(fleet.decoder.step_seconds(1), rel=0.01)


@given(
    size=st.sampled_from(["1B", "8B", "78B"]),
    gpu=st.sampled_from([*GPUS]),
    rate=st.floats(0.01, 1e5),
    images=st.integers(0, 3),
    output=st.integers(1, 4000),
    first=st.floats(20, 1e4),
    each=st.floats(1, 200),
)
def test_any_plan_carries_its_load_within_its_goals(
    folders, size, gpu, rate, images, output, first, each
):
    flags = [f"--images={images}", f"--output-tokens={output}"]
    flags += [f"--goal-first-token-ms={first}", f"--goal-per-token-ms={each}"]
    try:
        plan = planned(folders[size], *flags, gpu=gpu, rate=rate)
    except PlanError:
        reject()
    for fleet in filter(None, (plan.apart, plan.sharing)):
        assert fleet.decoders * fleet.decoder.capacity.requests_per_second > rate
        assert 1e3 * fleet.first_token_seconds <= first
        assert 1e3 * fleet.token_seconds <= each
    if images:
        assert plan.apart.encoders * encoder_capacity(plan.question).requests_per_second > rate
    assert "first bottleneck" in report(plan)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tp=1"], "leave a KV cache of 0 tokens.* raise --tensor-parallel-size"),
        (["--kv-cache-memory-bytes=70GiB"], r"has [\d.]+ GiB left .* lower --kv-cache-memory"),
        (["--kv-cache-memory-bytes=100MiB"], r"--kv-cache-memory-bytes holds [\d,]+ tokens"),
        (["--tp=128"], "use any size from 1 to 64"),
        (["--tp=9"], "does not split evenly"),
        (["--images=20"], "needs 66,916 tokens but the limit is 32,768"),
        (["--goal-first-token-ms=50"], r"takes [\d,]+ ms to the first token"),
        (["--goal-per-token-ms=1"], "raise --goal-per-token-ms"),
        (["--gpu=cpu", MEASURED[0]], "give --prefill-tokens-per-second, --decode"),
        (["--request-rate=nan"], "must be a number"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_its_remedy(folders, flags, message):
    result = tilewire("plan", folders["78B"], "--gpu=h100", "--request-rate=5", *flags)
    assert (result.returncode > 0, result.stdout, "Traceback" in result.stderr) == (True, "", False)
    assert re.search(message, result.stderr)


def test_the_chart_takes_the_values_and_runs_what_was_planned(folders, tmp_path):
    flags = ["--tp=16", "--max-dynamic-patch=6", "--kv-cache-memory-bytes=20GiB"]
    output = f"--output-values={tmp_path}/values.yaml"
    tilewire("plan", folders["78B"], "--gpu=H100", "--request-rate=100", *flags, output)
    fleet, objects = (
        planned(folders["78B"], *flags).apart,
        rendered({}, output.replace("output-", "")),
    )
    assert of_kind(objects, "Deployment")[1]["spec"]["replicas"] == fleet.encoders
    assert of_kind(objects, "LeaderWorkerSet")[0]["spec"]["replicas"] == fleet.decoders
    gateway, _, leader, _ = (pod["spec"]["containers"][0] for pod in pod_templates(objects))
    assert leader["resources"]["limits"] == {"nvidia.com/gpu": 8}
    assert {"/models/78B", "--max-dynamic-patch=6"} <= {*gateway["args"]}
    assert f"--kv-cache-memory-bytes={20 << 30}" in leader["args"]


def test_the_worked_example_is_what_the_command_prints(folders):
    page = (Path(__file__).parents[2] / "docs" / "planning.md").read_text()
    line, printed = re.search(r"```console\n\$ (.*?[^\\])\n(.*?)```", page, re.DOTALL).groups()
    _, _, _, *flags = line.replace("\\", "").split()
    flags = [flag.replace("values.yaml", "/dev/null") for flag in flags]
    assert tilewire("plan", folders["8B"], *flags).stdout == printed
