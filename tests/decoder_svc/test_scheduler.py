"""The scheduler, driven with a model whose "KV cache" records what was written where."""

import random
import zlib
from itertools import pairwise

import pytest

from tilewire.errors import RequestError
from tilewire.sampling import Sampling
from tilewire.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from tilewire_decoder.scheduling.backlog import Bounds, queued_tokens, tokens_waiting_for_tiles
from tilewire_decoder.scheduling.blocks import BlockPool
from tilewire_decoder.scheduling.buffer import EmbeddingBuffer, Pull
from tilewire_decoder.scheduling.request import PENDING, Request, Tile
from tilewire_decoder.scheduling.scheduler import Scheduler

BLOCK, ROWS, PLACEHOLDER = 4, 6, 0


def make_request(*parts, max_tokens=3, salt=b"", probation=0):
    """A part is a count of text tokens, or (an image's name, its tiles)."""
    prompt, tiles = [], []
    for image, part in enumerate(parts):
        if isinstance(part, int):
            prompt += range(1, part + 1)
            continue
        for index in range(part[1]):
            tiles.append(Tile(len(prompt), ROWS, image, index, f"{part[0]}{index}".encode()))
            prompt += [PLACEHOLDER] * ROWS
    return Request(prompt, Sampling(max_tokens=max_tokens), tiles, salt, probation=probation)


def embeddings(tile):
    return [(tile.key, row) for row in range(tile.rows)]


def next_token(context):
    return zlib.crc32(repr(context).encode()) % 50


def right_answer(request):
    context = request.tokens[: request.prompt_length]
    for tile in request.tiles:
        context[tile.offset : tile.end] = embeddings(tile)
    for _ in range(request.sampling.max_tokens):
        context.append(next_token(context))
    return context[request.prompt_length :]


def answer(request):
    return request.tokens[request.prompt_length :]


class World:
    def __init__(
        self, blocks=100, buffer_tiles=100, budget=100, sequences=100, overlaps=False, paces=False
    ):
        self.pool, self.buffer = BlockPool(blocks, BLOCK), EmbeddingBuffer(buffer_tiles * ROWS)
        self.scheduler = Scheduler(self.pool, self.buffer, budget, sequences, paces)
        self.limits = budget, sequences
        self.slots, self.in_flight, self.pulled = {}, [], []
        self.overlaps, self.under_way, self.last_samples = overlaps, None, {}

    def add(self, *parts, **options):
        self.scheduler.add(request := make_request(*parts, **options))
        return request

    def step(self, meanwhile=lambda: None, is_patient=False):
        step = self.scheduler.next_step(is_patient)
        for order in self.buffer.take_orders():
            if isinstance(order, Pull):
                self.in_flight += [(order.request, index) for index in order.tiles]
                self.pulled += [(order.request, index) for index in order.tiles]
            else:
                self.in_flight = [pull for pull in self.in_flight if pull[0] is not order.request]
        assert sum(chunk.end - chunk.start for chunk in step) <= self.limits[0]
        assert len(step) <= (1 if any(c.request.probation for c in step) else self.limits[1])
        assert self.buffer.reserved_rows <= self.buffer.capacity_rows
        meanwhile()
        tokens = [self._compute(chunk) for chunk in step]
        self.last_samples = {c.request: token for c, token in zip(step, tokens, strict=True)}
        done = step, tokens
        if self.overlaps:
            done, self.under_way = self.under_way or ([], []), done
        self.scheduler.commit(*done)
        return step or done[0]

    def _compute(self, chunk):
        values = chunk.request.tokens[chunk.start : chunk.end]
        if values[-1] == PENDING:
            values[-1] = self.last_samples[chunk.request]
        for inlay in chunk.inlays:
            rows = inlay.embeddings[inlay.first : inlay.first + inlay.rows]
            values[inlay.offset : inlay.offset + len(rows)] = rows
        slots = [(chunk.blocks[at // BLOCK], at % BLOCK) for at in range(chunk.end)]
        self.slots.update(zip(slots[chunk.start :], values, strict=True))
        return next_token([self.slots[slot] for slot in slots]) if chunk.samples else None

    def deliver(self, which=0):
        request, index = self.in_flight.pop(which)
        self.buffer.deliver(request, index, embeddings(request.tiles[index]))

    def run(self, deliver=True):
        for _ in range(20_000):
            if not self.step():
                if not (deliver and self.in_flight):
                    return
                self.deliver()
        pytest.fail("the scheduler goes round in circles")

    def assert_nothing_is_held(self):
        held = self.pool.capacity - self.pool.available
        assert (len(self.scheduler), held, self.buffer.reserved_rows) == (0, 0, 0)


@pytest.mark.parametrize("overlaps", [False, True])
def test_any_mix_of_requests_under_any_limits_ends_with_the_right_tokens_and_leaks_nothing(
    overlaps,
):
    preemptions = cache_hits = 0
    for seed in range(600):
        rng = random.Random(seed)
        world = World(
            blocks=rng.choice([20, 20, 24, 100]),
            buffer_tiles=rng.choice([1, 2, 3, 5, 50]),
            budget=rng.choice([1, 3, 5, 16, 100]),
            sequences=rng.choice([1, 3, 100, 100]),
            overlaps=overlaps,
            paces=seed % 2 == 0,
        )
        requests = []

        def sometimes_cancel(rng=rng, requests=requests, world=world):
            if requests and rng.random() < 0.02:
                world.scheduler.remove(requests.pop(rng.randrange(len(requests))))

        for _ in range(10):
            images = [(rng.choice("ab"), rng.randint(1, 3)) for _ in range(rng.randint(0, 2))]
            parts = [rng.choice([0, 5]), *images, rng.randint(1, 9)]
            probation = rng.choice([0, 0, 0, 0, 2, 50])
            requests.append(world.add(*parts, max_tokens=rng.randint(1, 30), probation=probation))
            for _ in range(rng.randrange(12)):
                if world.in_flight and rng.random() < 0.6:
                    world.deliver(rng.randrange(len(world.in_flight)))
                world.step(sometimes_cancel, is_patient=seed % 3 == 0)
        world.run()

        assert [answer(r) for r in requests] == [right_answer(r) for r in requests], seed
        world.assert_nothing_is_held()
        preemptions += world.scheduler.preemptions
        cache_hits += sum(bool(request.cached_tokens) for request in requests)
    assert preemptions > 500
    assert cache_hits > 500


def test_prefill_starts_on_the_first_tile_and_shares_its_step_with_decodes():
    world = World(budget=8)
    talker, looker = world.add(2, max_tokens=9), world.add(1, ("a", 3), 1)
    world.step()
    world.deliver()
    step = world.step()
    assert [(c.request, c.start, c.end) for c in step] == [(talker, 2, 3), (looker, 0, 1 + ROWS)]


def tokens_of(request, step):
    return sum(chunk.end - chunk.start for chunk in step if chunk.request is request)


@pytest.mark.parametrize(
    ("arrived", "tokens"),
    [(1, [4, 2, 0]), (2, [4, 4, 4]), (4, [2 * ROWS, 4, 4]), (5, [5 * ROWS + 1, 1, 1])],
)
def test_beside_decodes_a_prompt_trickles_but_lags_two_tiles_at_most_and_none_after_its_last(
    arrived, tokens
):
    world = World(paces=True)
    world.add(2, max_tokens=99)
    looker = world.add(("a", 5), 1)
    world.step()
    for _ in range(arrived):
        world.deliver()
    assert [tokens_of(looker, world.step()) for _ in tokens] == tokens


@pytest.mark.parametrize("reason", ["no decodes", "patient", "another is kept out"])
def test_a_prompt_does_not_trickle_if_that_helps_nobody_or_delays_another(reason):
    world = World(paces=True, sequences=2)
    world.add(2, max_tokens=1 if reason == "no decodes" else 99)
    looker = world.add(("a", 5), 1)
    world.step()
    world.deliver()
    if reason == "another is kept out":
        world.add(40)
    assert tokens_of(looker, world.step(is_patient=reason == "patient")) == ROWS


def test_patient_decodes_wait_for_a_prefill_to_join_and_only_while_one_is_coming():
    world = World()
    talker, looker = world.add(2, max_tokens=9), world.add(("a", 2), 1)

    def patient_step():
        return [chunk.request for chunk in world.step(is_patient=True)]

    assert patient_step() == [talker]  # its prompt
    for _ in range(2):
        assert patient_step() == []
        world.deliver()
        assert patient_step() == [talker, looker]
    assert patient_step() == [talker, looker]


@pytest.mark.parametrize(
    ("answers", "generated", "waits"), [(15, 255, True), (16, 1, False), (1, 256, False)]
)
def test_neither_a_full_batch_nor_a_long_answer_waits(answers, generated, waits):
    world = World(blocks=2000)
    for _ in range(answers):
        world.add(1, max_tokens=999)
    world.add(("a", 1), 1)
    for _ in range(generated):
        world.step()
    assert len(world.step(is_patient=True)) == (0 if waits else answers)


@pytest.mark.parametrize("limit", [{"sequences": 1}, {"blocks": 4}])
def test_no_answer_waits_for_a_prefill_that_it_is_in_the_way_of(limit):
    world = World(**limit)
    talker, _ = world.add(2, max_tokens=9), world.add(("a", 2), 1)
    world.step()
    world.deliver()
    assert [chunk.request for chunk in world.step(is_patient=True)] == [talker]


@pytest.mark.parametrize("tiles_arrived", [0, 1])
def test_a_request_that_waits_for_tiles_delays_no_other_even_for_the_last_blocks(tiles_arrived):
    world = World(blocks=6, sequences=1)
    waiter = world.add(1, ("a", 3), 1)
    world.step()
    for _ in range(tiles_arrived):
        world.deliver()
        world.step()
    talker = world.add(15)
    assert [world.step()[0].request for _ in range(3)] == [talker] * 3
    world.run()
    assert answer(waiter) == right_answer(waiter)


def test_a_waiting_request_gives_way_to_younger_ones_only_once():
    world = World(blocks=6)
    waiter = world.add(1, ("a", 3), 1)
    for _ in range(5):
        world.run(deliver=False)
        world.deliver()
        world.run(deliver=False)
        world.add(20, max_tokens=1, salt=random.randbytes(8))
        if answer(waiter):
            break
    assert (answer(waiter), world.scheduler.preemptions) == (right_answer(waiter), 1)


def test_tiles_inside_a_cached_prefix_are_never_pulled():
    world = World()
    world.add(2, ("a", 3), 8)
    world.run()
    world.pulled.clear()
    again = world.add(2, ("a", 3), 9)
    world.run()
    assert (world.pulled, again.cached_tokens, answer(again)) == ([], 28, right_answer(again))


@pytest.mark.parametrize(
    ("image", "salt", "cached"), [("a", b"", 20), ("b", b"", 4), ("a", b"x", 0)]
)
def test_blocks_are_shared_only_up_to_the_first_difference_in_image_or_salt(image, salt, cached):
    world = World()
    world.add(5, (image, 2), 4, salt=salt)
    world.run()
    request = world.add(5, ("a", 2), 4)
    world.run()
    assert request.cached_tokens == cached


def test_block_keys_are_the_same_however_they_are_asked_for_and_cover_each_tile():
    def keys(second_image, *cuts):
        request = make_request(3, ("a", 1), (second_image, 1), 9)
        return [key for cut in pairwise(cuts) for key in request.block_keys(*cut, BLOCK)]

    whole = keys("b", 0, 6)
    assert len(set(whole)) == 6
    assert (keys("b", 0, 0, 1, 2, 5, 6), keys("b", 4, 6)) == (whole, whole[4:])
    assert [a == b for a, b in zip(keys("c", 0, 6), whole, strict=True)] == [True] * 2 + [False] * 4


@pytest.mark.parametrize(
    ("max_tokens", "token", "reason"),
    [
        (2, 8, None),
        (2, 9, FINISH_REASON_STOP),
        (1, 8, FINISH_REASON_LENGTH),
        (1, 9, FINISH_REASON_STOP),
    ],
)
def test_a_stop_token_ends_an_answer_as_stopped_even_at_its_length(max_tokens, token, reason):
    scheduler = World().scheduler
    request = Request([1, 2], Sampling(max_tokens=max_tokens, stop_token_ids=frozenset([9])))
    scheduler.add(request)
    endings = scheduler.commit(scheduler.next_step(), [token])
    assert (endings.get(request), request.has_left) == (reason, reason is not None)


def test_an_answer_resumed_from_its_tokens_counts_them_against_the_limit():
    world, whole = World(), make_request(5, max_tokens=6)
    resumed = Request(whole.tokens, whole.sampling, generated=right_answer(whole)[:4])
    world.scheduler.add(resumed)
    world.run()
    assert answer(resumed) == right_answer(whole)


@pytest.mark.parametrize("buffer_tiles", [20, 1000])
def test_a_one_tile_request_is_not_stuck_behind_64_images(buffer_tiles):
    world = World(blocks=2000, buffer_tiles=buffer_tiles, budget=16)
    large = world.add(*((f"image {number}", 13) for number in range(64)), 1)
    small = None
    while not (small and small.has_left):
        assert not large.has_left
        world.step()
        while world.in_flight:
            world.deliver()
        small = small or (large.computed and world.add(("a", 1), 1))
    assert large.computed < 2 * 13 * ROWS


def test_a_stream_of_short_prompts_cannot_starve_a_long_one():
    world = World(budget=10)
    long = world.add(200, max_tokens=1)
    for number in range(250):
        world.add(10, max_tokens=1, salt=str(number).encode())
        world.step()
    assert answer(long) == right_answer(long)


@pytest.mark.parametrize("is_patient", [False, True])
def test_answers_go_on_between_the_steps_that_a_suspect_takes_alone(is_patient):
    world = World()
    world.add(("a", 1), 1)
    talker, suspect = world.add(2, max_tokens=99), world.add(2, max_tokens=99, probation=8)
    steps = [[chunk.request for chunk in world.step(is_patient=is_patient)] for _ in range(10)]
    last = [] if is_patient else [talker, suspect]  # its probation is over
    assert steps == [*[[suspect]] * 4, [talker], *[[suspect]] * 4, last]


def test_admission_counts_uncached_tokens_and_no_request_for_more_than_half():
    world, bounds = World(), Bounds(tokens=100, requests=99)

    def admits(size, salt, admitted=False):
        try:
            bounds.admit(world.scheduler, make_request(size, salt=salt), admitted)
        except RequestError:
            return False
        return True

    assert admits(200, b"cached")
    world.run()
    asked = [(300, b"a"), (40, b"b"), (40, b"c"), (200, b"cached"), (40, b"d", True)]
    assert [admits(*each) for each in asked] == [True, True, False, True, True]


def test_tokens_count_as_waiting_for_tiles_only_while_the_encoders_are_behind():
    world = World(buffer_tiles=2, sequences=1)
    world.add(1, max_tokens=99)
    for name in "abc":
        world.add((name, 2), 1)
    world.step()
    prompts = world.scheduler.prompts
    assert (queued_tokens(prompts), tokens_waiting_for_tiles(prompts)) == (39, 39)
    world.deliver(), world.deliver(), world.step()
    assert (queued_tokens(prompts), tokens_waiting_for_tiles(prompts)) == (39, 0)


def test_tiles_are_awaited_until_the_last_has_arrived_or_their_request_has_left():
    world = World(budget=2)
    world.add(("cat", 2), 1)
    world.step()
    world.deliver()
    assert world.scheduler.awaits_tiles
    world.deliver()
    world.step()
    assert (world.buffer.reserved_rows, world.scheduler.awaits_tiles) == (2 * ROWS, False)

    leaving = world.add(("dog", 1), 1)
    world.step()
    assert world.scheduler.awaits_tiles
    world.scheduler.remove(leaving)
    assert not world.scheduler.awaits_tiles
