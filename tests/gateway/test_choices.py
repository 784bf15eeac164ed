import random
from collections import Counter

import pytest

from tilewire_gateway.choices import choose_decoder, spread

KEYS = [str(number).encode() for number in range(600)]


def idle(count):
    return {f"replica {number}": 0 for number in range(count)}


def holders(key, tiles, loads):
    return [encoder for share, encoder in spread(key, tiles, loads, 32) for _ in share]


@pytest.mark.parametrize(
    ("tiles", "encoders", "sizes"),
    [(1, 5, [1]), (7, 5, [7]), (13, 1, [13]), (13, 2, [7, 6]), (13, 9, [5, 4, 4])],
)
def test_tiles_go_in_even_ranges_to_different_encoders(tiles, encoders, sizes):
    for key in KEYS[:50]:
        ranges, names = zip(*spread(key, tiles, idle(encoders), 32), strict=True)
        assert [tile for share in ranges for tile in share] == [*range(tiles)]
        assert ([*map(len, ranges)], len({*names})) == (sizes, len(sizes))


def test_gateways_agree_whatever_their_order_and_small_differences_in_load():
    rng = random.Random(0)
    for key in KEYS[:100]:
        shuffled = {name: rng.randrange(33) for name in rng.sample([*idle(6)], 6)}
        assert holders(key, 13, shuffled) == holders(key, 13, idle(6))


def test_work_is_shared_evenly_and_a_new_encoder_moves_little_of_it():
    before, after = ([e for key in KEYS for e in holders(key, 13, idle(n))] for n in (7, 8))
    assert max(Counter(before).values()) < 1.2 * len(before) / 7
    assert sum(map(str.__ne__, before, after)) < 0.2 * len(before)


def test_only_an_overloaded_encoders_tiles_move():
    for key in KEYS[:100]:
        usual, loaded = holders(key, 13, idle(4)), holders(key, 13, idle(4) | {"replica 2": 33})
        assert [old == new for old, new in zip(usual, loaded, strict=True)] == [
            old != "replica 2" for old in usual
        ]


def test_a_conversation_stays_with_its_prefix_until_waiting_would_cost_more():
    home = choose_decoder(b"talk", "", idle(4), 500)
    assert choose_decoder(b"talk", "gone", idle(4) | {home: 500}, 500) == home
    other = choose_decoder(b"talk", "", idle(4) | {home: 501}, 500)
    assert (other != home, choose_decoder(b"talk", other, idle(4), 500)) == (True, other)
