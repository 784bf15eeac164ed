"""Finds replicas for a request among those that can take it now, and waits out a gap."""

import asyncio
import logging
import random
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import TypeVar

from tilewire.errors import Reason, RequestError
from tilewire.internal.v1.replica_pb2 import Fingerprints
from tilewire.serving.fleet import Fleet
from tilewire.serving.replicas import ANSWER_LOAD, Replica, State
from tilewire.settings import GatewaySettings
from tilewire_gateway.choices import choose_decoder, spread

logger = logging.getLogger(__name__)

Found = TypeVar("Found")

TICK_SECONDS = 0.1
_CONVERSATIONS_KEPT = 50_000
_SLACK_ANSWERS = 4
_SLACK_SHARE = 16  # an encoder is overloaded when it is this part of its queue behind the idlest
_PROBLEMS_SHOWN = 4
_ROOM_SECONDS = 0.2, 1.0  # between looks for room, scattered so that waiters do not come at once
_FEW_WAITERS = 500


class Router:
    def __init__(self, settings: GatewaySettings, fingerprints: Fingerprints) -> None:
        """Without weights of its own, the gateway takes on those of most of its first decoders."""
        self.fingerprints = fingerprints
        self.encoders = Fleet("encoder", settings.encoder, fingerprints, settings)
        self.decoders = Fleet("decoder", settings.decoder, fingerprints, settings)
        self._failover_timeout = settings.failover_timeout
        self._waiters = 0
        self._last_went: OrderedDict[bytes, str] = OrderedDict()
        # When a request could last be served: one without images, and one with.
        self._last_served = dict.fromkeys((False, True), time.monotonic())

    def tick(self) -> None:
        if not self.fingerprints.language:
            self._settle_on_weights()
        for has_images in (False, True):
            if not self.problem(has_images):
                self._last_served[has_images] = time.monotonic()

    def problem(self, has_images: bool = False) -> RequestError | None:
        """The error that a request would meet now, if it did not wait."""
        try:
            self._fit_decoders(has_images)
        except RequestError as error:
            return error
        return None

    def check_room(self, has_images: bool) -> None:
        """Refuses a new request before any work is spent on it, if a whole tier is full."""
        for fleet in (self.decoders, self.encoders)[: 1 + has_images]:
            if ready := fleet.ready:
                _with_room(ready)

    def max_model_len(self) -> int:
        """The least, so that any decoder can take over an answer."""
        return min(decoder.info.decoder.max_model_len for decoder in self._fit_decoders(False))

    async def patiently(
        self, find: Callable[[], Found], has_images: bool, deadline: float
    ) -> Found:
        """Waits for replicas, unless they have been missing for --failover-timeout already."""
        give_up = min(deadline, self._last_served[has_images] + self._failover_timeout)
        while True:
            try:
                return find()
            except RequestError as error:
                is_late = time.monotonic() > give_up
                if error.reason is not Reason.UNAVAILABLE or is_late or self._is_vain(has_images):
                    raise
            await asyncio.sleep(TICK_SECONDS)

    async def wait_for_room(self, deadline: float) -> None:
        """Many waiters each look less often, or the looking would take a core."""
        self._waiters += 1
        seconds = random.uniform(*_ROOM_SECONDS) * max(1, self._waiters / _FEW_WAITERS)
        try:
            await asyncio.sleep(min(seconds, deadline - time.monotonic()))
        finally:
            self._waiters -= 1

    def decoder(
        self, conversation: bytes, tokens: int, has_images: bool, admitted: bool
    ) -> Replica:
        decoders = self._fit_decoders(has_images)
        if not admitted:
            self.check_room(has_images)
        decoders = _with_room(decoders, admitted)
        by_id = {decoder.id: decoder for decoder in decoders}
        loads = {name: decoder.load for name, decoder in by_id.items()}
        # A cached prefix can save the prompt's tokens at most.
        slack = tokens + _SLACK_ANSWERS * ANSWER_LOAD
        chosen = choose_decoder(conversation, self._last_went.pop(conversation, ""), loads, slack)
        self._last_went[conversation] = chosen
        if len(self._last_went) > _CONVERSATIONS_KEPT:
            self._last_went.popitem(last=False)
        return by_id[chosen]

    def encoders_of(self, decoder: Replica) -> list[Replica]:
        reached = set(decoder.info.decoder.encoders)
        return [encoder for encoder in self.encoders.ready if encoder.id in reached]

    def shares(
        self, image_key: bytes, tiles: int, decoder: Replica, admitted: bool
    ) -> list[tuple[range, Replica]]:
        if not (encoders := self.encoders_of(decoder)):
            raise self._no_encoder()
        by_id = {each.id: each for each in (encoders if admitted else _with_room(encoders))}
        loads = {name: encoder.load for name, encoder in by_id.items()}
        slack = min(each.info.encoder.max_queued_tiles for each in encoders) // _SLACK_SHARE
        return [(share, by_id[name]) for share, name in spread(image_key, tiles, loads, slack)]

    def _fit_decoders(self, has_images: bool) -> list[Replica]:
        if not (self.fingerprints.language and (decoders := self.decoders.ready)):
            raise _none_ready(self.decoders)
        if has_images and not (decoders := [*filter(self.encoders_of, decoders)]):
            raise self._no_encoder()
        return decoders

    def _no_encoder(self) -> RequestError:
        if not self.encoders.ready:
            return _none_ready(self.encoders)
        return RequestError(
            Reason.UNAVAILABLE,
            "no decoder reaches a ready encoder; check the network between them, and give "
            "gateways and decoders the same --encoder",
        )

    def _is_vain(self, has_images: bool) -> bool:
        """Whether a tier is wrongly set up, rather than away."""
        return any(
            not fleet.sources or {r.state for r in fleet.listed} == {State.MISMATCHED}
            for fleet in (self.decoders, self.encoders)[: 1 + has_images]
        )

    def _settle_on_weights(self) -> None:
        if (ready := self.decoders.ready) and all(r.was_asked for r in self.decoders.listed):
            votes = Counter(decoder.info.fingerprints.SerializeToString() for decoder in ready)
            self.fingerprints.ParseFromString(votes.most_common(1)[0][0])
            logger.info("serving the weights with fingerprint %s", self.fingerprints.language)
            for replica in (*ready, *self.encoders.ready):
                replica.judge()


def _with_room(replicas: Sequence[Replica], admitted: bool = False) -> list[Replica]:
    refusals = [replica.refusal(admitted) for replica in replicas]
    if all(refusals) and (refusal := refusals[0]):
        raise refusal
    return [replica for replica, refusal in zip(replicas, refusals, strict=True) if not refusal]


def _none_ready(fleet: Fleet) -> RequestError:
    causes = [f"the one at {r.address} {r.problem}" for r in fleet.listed if r.problem]
    sources = ", ".join(fleet.sources[:_PROBLEMS_SHOWN])
    nothing = f"none has been found at {sources}" if sources else "the gateway was given none"
    return RequestError(
        Reason.UNAVAILABLE,
        f"no {fleet.tier} is ready ({'; '.join(causes[:_PROBLEMS_SHOWN]) or nothing}); "
        "try again if one is still loading, or else start one, with a --host that can be reached",
    )
