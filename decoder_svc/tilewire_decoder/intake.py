"""Checks a gateway's Start message, so that nothing which reaches a batch can break it."""

from dataclasses import dataclass

from tilewire.errors import Reason, RequestError
from tilewire.internal.v1.decoder_pb2 import MODALITY_IMAGE, Start
from tilewire.internal.v1.replica_pb2 import Fingerprints
from tilewire.sampling import Sampling
from tilewire.tiles import tile_key
from tilewire_decoder.scheduling.request import Request, Tile


@dataclass(frozen=True)
class Intake:
    fingerprints: Fingerprints
    vocabulary: int
    max_model_len: int
    rows_per_tile: int

    def accept(self, start: Start) -> Request:
        if start.fingerprints != self.fingerprints:
            raise RequestError(
                Reason.MISMATCH,
                f"the decoder's fingerprint is {self.fingerprints.language}, but the request needs "
                f"{start.fingerprints.language}; start all tiers from the same checkpoint",
            )
        prompt, generated = start.prompt_token_ids, start.generated_token_ids
        vocabulary = min(start.vocabulary or self.vocabulary, self.vocabulary)
        sampling = Sampling.from_proto(start.sampling, vocabulary, max_tokens=0)
        if len(prompt) + sampling.max_tokens > self.max_model_len:
            raise RequestError(
                Reason.CONTEXT_LENGTH_EXCEEDED,
                f"{len(prompt):,} prompt tokens and {sampling.max_tokens:,} more pass the limit of "
                f"{self.max_model_len:,}; lower max_tokens or raise --max-model-len",
            )
        if not prompt or len(generated) >= sampling.max_tokens:
            raise RequestError(
                Reason.INVALID_REQUEST,
                "there is no prompt, or nothing to generate; run the same version of every tier",
            )
        if (largest := max([*prompt, *generated])) >= self.vocabulary:
            raise RequestError(
                Reason.MISMATCH,
                f"the prompt has token {largest:,}, but the model has only {self.vocabulary:,}; "
                "check that the tokenizer belongs to this checkpoint",
            )
        tiles = self._tiles(start)
        return Request(
            prompt, sampling, tiles, start.cache_salt, generated, vocabulary, start.probation
        )

    def _tiles(self, start: Start) -> list[Tile]:
        tiles: list[Tile] = []
        rows = self.rows_per_tile
        for span in start.spans:
            previous = tiles[-1] if tiles else None
            next_tile = previous.index + 1 if previous and previous.image == span.image else 0
            if span.modality != MODALITY_IMAGE:
                problem = f"has modality {span.modality}, but only images are served"
            elif span.rows != span.tile_count * rows:
                problem = f"has {span.rows} placeholders for {span.tile_count * rows} rows"
            elif span.first_tile != next_tile:
                problem = f"starts at tile {span.first_tile}, but tile {next_tile} is next"
            elif previous and span.offset < previous.end:
                problem = f"overlaps the one before, which ends at {previous.end}"
            elif span.offset + span.rows > len(start.prompt_token_ids):
                problem = f"runs past the prompt's {len(start.prompt_token_ids)} tokens"
            else:
                for offset in range(span.offset, span.offset + span.rows, rows):
                    key = tile_key(span.image_key, next_tile)
                    tiles.append(Tile(offset, rows, span.image, next_tile, key))
                    next_tile += 1
                continue
            raise RequestError(
                Reason.MISMATCH,
                f"the span at {span.offset} {problem}; run the same version of every tier",
            )
        return tiles
