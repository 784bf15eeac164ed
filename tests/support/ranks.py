"""Ranks without a server. As a program: RANK SIZE MEETING FOLDER..., a follower of each in turn."""

import sys

import torch

from tilewire.cli.flags import flag, flag_names
from tilewire.model.opening import open_model
from tilewire.settings import DecoderSettings
from tilewire_decoder.group import Group
from tilewire_decoder.plan import Plan
from tilewire_decoder.rank import Rank

CPU = torch.device("cpu")
NEXT_MODEL = Plan(0, [], [], [])


def load_rank(model, group=None, **changes):
    defaults = {name: flag(name).default for name in flag_names(DecoderSettings)}
    settings = DecoderSettings(
        model="", **defaults | {"dtype": "float32", "max_num_seqs": 1} | changes
    )
    language = model.description.language
    return Rank(language, model.checkpoint, settings, group or Group(CPU), lambda _step: None)


if __name__ == "__main__":
    number, size, meeting, *folders = sys.argv[1:]
    ranks = Group(CPU, int(number), int(size), meeting)
    for folder in folders:
        rank = load_rank(open_model(folder), ranks)
        while (plan := Plan.unpack(ranks.share())) != NEXT_MODEL:
            rank.compute(plan)
