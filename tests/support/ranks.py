"""Ranks without a server. As a program: RANK SIZE MEETING FOLDER..., a follower of each in turn."""

import sys

import torch

from tilewire.cli.flags import flag, flag_names
from tilewire.model.opening import open_model
from tilewire.settings import DecoderSettings
from tilewire_decoder.group import Group
from tilewire_decoder.meeting import meet
from tilewire_decoder.plan import Plan
from tilewire_decoder.rank import Rank
from tilewire_kernels.choice import choose_kernels

CPU = torch.device("cpu")
NEXT_MODEL = Plan(0, [], [], [])


def load_rank(model, group=None, kernels=None, **changes):
    kernels = kernels or choose_kernels("float32")
    defaults = {name: flag(name).default for name in flag_names(DecoderSettings)}
    settings = DecoderSettings(model="", **defaults | {"max_num_seqs": 1} | changes)
    language, group = model.description.language, group or Group(kernels.device)
    return Rank(language, model.checkpoint, settings, kernels, group, lambda _step: None)


if __name__ == "__main__":
    number, size, meeting, *folders = sys.argv[1:]
    ranks = Group(CPU, int(number), int(size), meet(meeting, int(number), int(size)))
    for folder in folders:
        rank = load_rank(open_model(folder), ranks)
        while (plan := Plan.unpack(ranks.share())) != NEXT_MODEL:
            rank.compute(plan)
