"""The three tiers' real parts in one process, for tests that need logits or many settings."""

from functools import partial

import torch

from tests.support.chats import messages
from tests.support.ranks import load_rank
from tilewire.hashing import digest
from tilewire.model.opening import open_model
from tilewire.sampling import Sampling
from tilewire_decoder import runner as decoder
from tilewire_decoder.scheduling.blocks import BlockPool
from tilewire_decoder.scheduling.buffer import EmbeddingBuffer, Pull
from tilewire_decoder.scheduling.request import Request, Tile
from tilewire_decoder.scheduling.scheduler import Scheduler
from tilewire_encoder import runner as encoder
from tilewire_encoder.pixels import cut_tiles
from tilewire_gateway.prompt import PromptBuilder
from tilewire_kernels.choice import choose_kernels
from tilewire_kernels.paging import BLOCK_SIZE


class Pipeline:
    def __init__(
        self,
        folder,
        dtype="float32",
        group=None,
        lora=None,
        load_format="auto",
        kernels=None,
        quantization=None,
        **settings,
    ):
        choose = partial(choose_kernels, dtype, quantization=quantization)
        self._tower_kernels = kernels or choose(for_tower=True)
        kernels = kernels or choose()
        model = open_model(str(folder), load_format, lora)
        self.description = model.description
        self.prompts = PromptBuilder(folder, model.description, dummy=load_format == "dummy")
        self.encoder = encoder.Runner(model, self._tower_kernels)
        self._kernels = kernels
        self._rank = load_rank(model, group, kernels, **settings)
        self.decoder = decoder.Runner(self._rank)

    def prepare(self, chat, max_dynamic_patch=None):
        """The prompt, its tiles, and their embeddings."""
        tiling = self.description.tiling
        budget, rows = max_dynamic_patch or tiling.max_dynamic_patch, tiling.rows_per_tile
        prompt = self.prompts.build(messages(chat), budget, 1 << 20)
        pixels = [cut_tiles(image.data, tiling, budget, image.plan.grid) for image in prompt.images]
        encoded = [tile for image in pixels for tile in self.encoder.run(image)]
        embeddings = [
            torch.frombuffer(bytearray(tile.data), dtype=self._tower_kernels.dtype)
            .view(tile.header.rows, tile.header.width)
            .to(self._kernels.device, self._kernels.dtype)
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
        pool, buffer = BlockPool(self._rank.blocks, BLOCK_SIZE), EmbeddingBuffer(1 << 20)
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
                rows += self.decoder.forward(step).to("cpu", torch.float32)
                scheduler.commit(step, [forced[len(rows) - 1] if step[0].samples else None])
        return torch.stack(rows)
