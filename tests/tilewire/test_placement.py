import pytest

from tilewire.cli.placement import place
from tilewire.errors import StartupError


@pytest.mark.parametrize(
    ("arguments", "devices", "waits"),
    [
        ((0, 1, 1, 2), [None, None], [(), ()]),
        ((1, 1, 1, 1), [(0,), (0,)], [(), (0,)]),
        ((2, 1, 1, 1), [(1,), (0,)], [(), ()]),
        ((2, 1, 1, 2), [(1,), (0, 1)], [(), (0,)]),
        ((8, 3, 2, 3), [(6,), (7,), (6,), (0, 1, 2), (3, 4, 5)], [()] * 5),
        ((4, 1, 1, 2, [0]), [(0,), (1, 2)], [(), ()]),
        ((4, 1, 1, 2, None, [3, 2]), [(0,), (3, 2)], [(), ()]),
        ((2, 1, 1, 2, [0]), [(0,), (0, 1)], [(), (0,)]),
    ],
)
def test_tiers_share_a_gpu_only_if_they_must_and_then_start_in_turn(arguments, devices, waits):
    places = place(*arguments)
    assert ([p.device_ids for p in places], [p.after for p in places]) == (devices, waits)


def test_decoders_on_one_gpu_each_leave_the_next_its_share():
    assert [(p.after, p.memory_share) for p in place(1, 0, 2, 1)] == [((), 0.5), ((0,), 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 1, 1, 2), "needs a GPU for each rank, but decoders have 1"),
        ((4, 1, 1, 2, None, [1, 1]), "decoders have 1"),
        ((2, 1, 1, 1, [2]), "--encoder-devices names GPU 2, but 2 are visible"),
        ((0, 1, 1, 1, None, [0]), "--decoder-devices names GPU 0, but 0 are visible"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(arguments, message):
    with pytest.raises(StartupError, match=message):
        place(*arguments)
