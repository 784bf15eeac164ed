"""The three tiers' real parts in one process, for tests that need logits or many settings."""

import torch

from tests.support.chats import messages
from tilewire.cli.flags import flag, flag_names
from tilewire.model.catalog import describe
from tilewire.model.checkpoint import Checkpoint
from tilewire.sampling import Sampling
from tilewire.settings import DecoderSettings
from tilewire.tiles import digest
from tilewire_decoder import runner as decoder
from tilewire_decoder.scheduling.blocks import BlockPool
from tilewire_decoder.scheduling.buffer import EmbeddingBuffer, Pull
from tilewire_decoder.scheduling.request import Request, Tile
from tilewire_decoder.scheduling.scheduler import Scheduler
from tilewire_encoder import runner as encoder
from tilewire_encoder.pixels import cut_tiles
from tilewire_gateway.prompt import PromptBuilder
from tilewire_gateway.tokenizer import Tokenizer
from tilewire_kernels.paging import BLOCK_SIZE


def decoder_settings(folder, **changes):
    defaults = {name: flag(name).default for name in flag_names(DecoderSettings)}
    return DecoderSettings(model=str(folder), **defaults | changes)


class Pipeline:
    def __init__(self, folder, dtype="float32"):
        self.description, checkpoint = describe(folder), Checkpoint(folder)
        self._dtype = getattr(torch, dtype)
        self._prompts = PromptBuilder(self.description, Tokenizer(folder))
        self._encoder = encoder.Runner(self.description, checkpoint, dtype)
        self._decoder = decoder.Runner(
            self.description, checkpoint, decoder_settings(folder, dtype=dtype, max_num_seqs=1)
        )

    def prepare(self, chat, max_dynamic_patch=None):
        """The prompt, its tiles, and their embeddings."""
        tiling = self.description.tiling
        budget, rows = max_dynamic_patch or tiling.max_dynamic_patch, tiling.rows_per_tile
        prompt = self._prompts.build(messages(chat), budget, 1 << 20)
        pixels = [cut_tiles(image.data, tiling, budget, image.plan.grid) for image in prompt.images]
        encoded = [tile for image in pixels for tile in self._encoder.run(image)]
        embeddings = [
            torch.frombuffer(bytearray(tile.data), dtype=self._dtype).view(tile.rows, tile.width)
            for tile in encoded
        ]
        tiles = [
            Tile(
                span.offset + i * rows,
                rows,
                span.image,
                span.first_tile + i,
                digest(span.offset, i),
            )
            for span in prompt.spans
            for i in range(span.tile_count)
        ]
        return prompt.token_ids, tiles, embeddings

    def forced_logits(self, prepared, forced, budget=512):
        """The logits before each of the `forced` tokens."""
        prompt, tiles, embeddings = prepared
        pool, buffer = BlockPool(self._decoder.blocks, BLOCK_SIZE), EmbeddingBuffer(1 << 20)
        scheduler = Scheduler(pool, buffer, budget, 1)
        request = Request(prompt, Sampling(max_tokens=len(forced)), tiles)
        scheduler.add(request)
        rows = []
        while len(scheduler):
            step = scheduler.next_step()
            for order in buffer.take_orders():
                assert isinstance(order, Pull)
                for index in order.tiles:
                    buffer.deliver(request, index, embeddings[index])
            if step:
                rows += self._decoder.logits(step)
                scheduler.commit(step, [forced[len(rows) - 1] if step[0].samples else None])
        return torch.stack(rows)
