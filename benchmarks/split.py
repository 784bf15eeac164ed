"""What the gateway and the wire add to a first token.

The difference between two runs of the real model is smaller than their noise. So it is taken on a
model with the same tokenizer, tiles and embeddings, but almost no arithmetic.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.engines import started, tilewire_command
from benchmarks.figures import Limited, median_seconds
from benchmarks.workload import MODEL, PHOTO, questions
from tests.support.pipeline import Pipeline
from tilewire.model.files import locate
from tilewire_encoder.pixels import cut_tiles

_REPEATS = 5


def cost_of_the_split(rounds: int, scratch: Path) -> Iterator[Limited]:
    with started("split", tilewire_command(), scratch) as real:
        whole = 1e3 * real.ask(questions(1, PHOTO, 1))[0].first_token
    folder = _hollow_model(scratch / "hollow")
    pipeline = Pipeline(folder, "auto", load_format="dummy")
    (question,), tiling = questions(1, PHOTO), pipeline.description.tiling
    prepared = pipeline.prepare([("user", question.image, question.text)])
    grid = tiling.plan(PHOTO, tiling.max_dynamic_patch).grid

    def without_the_split() -> None:
        for tile in cut_tiles(question.image, tiling, tiling.max_dynamic_patch, grid):
            pipeline.encoder.run([tile])
        pipeline.forced_logits(prepared, [0])

    costs = []
    with started("hollow", tilewire_command(folder, "--load-format=dummy"), scratch) as hollow:
        for _ in range(rounds):
            served = median(t.first_token for t in hollow.ask(questions(_REPEATS, PHOTO, 1)))
            costs.append(1e3 * (served - median_seconds(without_the_split, _REPEATS)))
    title = "Cost of the split: gateway and wire"
    yield Limited(title, "ms", costs, [whole] * rounds, "first token", most=0.03)


def _hollow_model(folder: Path) -> Path:
    shutil.copytree(
        locate(MODEL, weights=False), folder, ignore=shutil.ignore_patterns("*.safetensors")
    )
    config = json.loads((folder / "config.json").read_text())
    thin = {"num_hidden_layers": 1, "intermediate_size": 64, "num_attention_heads": 1}
    config["vision_config"] |= thin | {"hidden_size": 32}
    config["text_config"] |= thin | {"num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
