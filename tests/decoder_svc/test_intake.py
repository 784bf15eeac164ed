import pytest

from tilewire.errors import RequestError
from tilewire.internal.v1.decoder_pb2 import MODALITY_IMAGE, Start
from tilewire.internal.v1.replica_pb2 import Fingerprints
from tilewire_decoder.intake import Intake

INTAKE = Intake(Fingerprints(language="ours"), vocabulary=50, max_model_len=40, rows_per_tile=4)


def span(**changes):
    return {"offset": 2, "rows": 8, "tile_count": 2, "modality": MODALITY_IMAGE} | changes


def start(**changes):
    fields = {
        "prompt_token_ids": [1] * 20,
        "spans": [span()],
        "sampling": {"max_tokens": 5},
        "fingerprints": {"language": "ours"},
    }
    return Start(**fields | changes)


def test_a_span_is_shared_out_among_its_tiles():
    tiles = INTAKE.accept(start(spans=[span(), span(offset=11, first_tile=2)])).tiles
    assert [(tile.offset, tile.index) for tile in tiles] == [(2, 0), (6, 1), (11, 2), (15, 3)]
    assert len({tile.key for tile in tiles}) == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fingerprints": {"language": "theirs"}}, "is ours, but the request needs theirs"),
        ({"sampling": {"max_tokens": 21}}, "20 prompt tokens and 21 more pass the limit of 40"),
        ({"sampling": {"max_tokens": 5, "top_p": 0}}, "top_p is 0"),
        ({"prompt_token_ids": []}, "no prompt"),
        ({"generated_token_ids": [1] * 5}, "nothing to generate"),
        ({"generated_token_ids": [50]}, "token 50, but the model has only 50"),
        ({"spans": [span(rows=7)]}, "7 placeholders for 8 rows"),
        ({"spans": [span(offset=13)]}, "runs past the prompt's 20 tokens"),
        ({"spans": [span(), span(offset=9, image=1)]}, "overlaps"),
        ({"spans": [span(first_tile=1)]}, "starts at tile 1, but tile 0 is next"),
        ({"spans": [span(modality=0)]}, "only images"),
    ],
)
def test_what_could_break_a_batch_is_refused_first(changes, message):
    with pytest.raises(RequestError, match=message):
        INTAKE.accept(start(**changes))
