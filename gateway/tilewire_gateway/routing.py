"""Which decoder answers a request, and which encoder holds each of its images."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from tilewire.errors import Reason, RequestError
from tilewire.serving.replicas import Replica
from tilewire.tiles import digest


class Router:
    def __init__(self, encoders: Sequence[Replica], decoders: Sequence[Replica]) -> None:
        self._encoders = encoders
        self._decoders = decoders
        self._in_flight: Counter[Replica] = Counter()

    def problem(self) -> RequestError | None:
        """The error that a request would meet now."""
        try:
            decoder = self.choose_decoder()
            if self._encoders:
                self.choose_encoder(b"", decoder.info.fingerprints.vision)
        except RequestError as error:
            return error
        return None

    def choose_decoder(self) -> Replica:
        if ready := [decoder for decoder in self._decoders if not decoder.problem]:
            return min(ready, key=lambda decoder: self._in_flight[decoder])
        raise _none_ready("decoder", {r.address: r.problem for r in self._decoders})

    @contextmanager
    def using_decoder(self, answers: int = 1) -> Iterator[Replica]:
        decoder = self.choose_decoder()
        self._in_flight[decoder] += answers
        try:
            yield decoder
        finally:
            self._in_flight[decoder] -= answers

    def choose_encoder(
        self, image_key: bytes, vision_fingerprint: str, avoid: Collection[str] = ()
    ) -> Replica:
        """By rendezvous hashing, so that an image meets its cached tiles from any gateway."""

        def problem(encoder: Replica) -> str | None:
            if (
                not encoder.problem
                and (theirs := encoder.info.fingerprints.vision) != vision_fingerprint
            ):
                return f"has the fingerprint {theirs}, but the decoder needs {vision_fingerprint}"
            return encoder.problem

        if ready := [encoder for encoder in self._encoders if not problem(encoder)]:
            return max(
                ready,
                key=lambda r: (
                    r.info.replica_id not in avoid,
                    digest(image_key, r.info.replica_id),
                ),
            )
        raise _none_ready("encoder", {r.address: problem(r) for r in self._encoders})


def _none_ready(tier: str, problems: dict[str, str | None]) -> RequestError:
    causes = "; ".join(f"the one at {address} {problem}" for address, problem in problems.items())
    return RequestError(
        Reason.UNAVAILABLE,
        f"no {tier} is ready ({causes or 'the gateway was given none'}); start one, or try again",
    )
