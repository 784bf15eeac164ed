"""transformers at the same shapes. Its pixels are ready on the device, which favours it."""

import time
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, InternVLConfig

from benchmarks.gpu.work import TILES, Work
from tilewire.model.catalog import describe

_IMAGE_TOKEN = 300


class Peer:
    def __init__(self, folder: Path, work: Work) -> None:
        description = describe(folder)
        spec, tower, tiling = description.language, description.tower, description.tiling
        text = {
            "model_type": "qwen2",
            "hidden_size": spec.width,
            "intermediate_size": spec.mlp_width,
            "num_hidden_layers": spec.layers,
            "num_attention_heads": spec.heads,
            "num_key_value_heads": spec.kv_heads,
            "vocab_size": spec.vocabulary,
        }
        vision = {
            "hidden_size": tower.width,
            "intermediate_size": tower.mlp_width,
            "num_hidden_layers": tower.layers,
            "num_attention_heads": tower.heads,
            "image_size": tiling.tile_size,
            "norm_type": "rms_norm" if tower.rms_norm else "layer_norm",
            "use_qk_norm": tower.qk_norm,
            "attention_bias": tower.qkv_bias,
        }
        config = InternVLConfig(
            text_config=text,
            vision_config=vision,
            image_token_id=_IMAGE_TOKEN,
            image_seq_length=tiling.rows_per_tile,
            tie_word_embeddings=False,
        )
        dtype = getattr(torch, work.dtype)
        with work.device:
            self._model = AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
            self._pixels = torch.randn(TILES, 3, tiling.tile_size, tiling.tile_size, dtype=dtype)
        self._work, self._rows = work, TILES * tiling.rows_per_tile

    def _ids(self, batch: int, length: int) -> torch.Tensor:
        return torch.randint(256, (batch, length), device=self._work.device)

    def tower_seconds(self) -> float:
        return self._work.seconds(lambda: self._model.get_image_features(self._pixels))

    def prefill_seconds(self) -> float:
        ids = self._ids(1, self._work.context)
        return self._work.seconds(lambda: self._model(ids, logits_to_keep=1))

    def decode_seconds(self, batch: int) -> float:
        cache = self._model(self._ids(1, self._work.context), logits_to_keep=1).past_key_values
        cache.batch_repeat_interleave(batch)
        ids = self._ids(batch, 1)
        return self._work.seconds(lambda: self._model(ids, past_key_values=cache))

    def requests_per_second(self, batch: int, prompt_tokens: int) -> float:
        """0 if the batch does not fit."""
        ids, answer = self._ids(batch, prompt_tokens), self._work.answer
        ids[:, 1 : 1 + self._rows] = _IMAGE_TOKEN
        start = time.perf_counter()
        try:
            output = self._model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                pixel_values=self._pixels.repeat(batch, 1, 1, 1),
                max_new_tokens=answer,
                do_sample=False,
                eos_token_id=None,
                suppress_tokens=[_IMAGE_TOKEN],
            ).cpu()
        except torch.OutOfMemoryError:
            return 0
        assert output.shape[1] == prompt_tokens + answer
        return batch / (time.perf_counter() - start)
