"""A plan as a page of text."""

import textwrap

from tilewire.bench.table import figure, markdown
from tilewire.planning import hardware
from tilewire.planning.hardware import GIB, Gpu
from tilewire.planning.question import Question
from tilewire.planning.replicas import Capacity, Decoder, encoder_bytes, encoder_capacity
from tilewire.planning.sizing import Plan

_WIDTH = 100


def report(plan: Plan) -> str:
    before = [_basis(plan.question), _request(plan.question)]
    after = filter(None, [_latency(plan), _traffic(plan), _bottleneck(plan), _sharing(plan)])
    tables = [_memory_table(plan), _tier_table(plan)]
    return "\n\n".join([*map(_wrapped, before), *tables, *map(_wrapped, after)])


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False)


def _basis(question: Question) -> str:
    rates = {
        "the tower": question.tiles_per_second,
        "prefill": question.prefill_tokens_per_second,
        "decode": question.decode_tokens_per_second,
    }
    measured = [name for name, rate in rates.items() if rate]
    parts = [f"your measured rates for {', '.join(measured)}"] * bool(measured)
    # Sharing puts the tower on a card, where a CPU's rate does not hold.
    if len(measured) < len(rates) or (question.gpu and not question.encoder_gpu):
        parts.append(
            f"{hardware.FLOPS_REACHED:.0%} of the data sheet's FLOPs and "
            f"{hardware.BANDWIDTH_REACHED:.0%} of its bandwidth, which no GPU has confirmed"
        )
    return f"These are estimates, from {', and otherwise '.join(parts)}."


def _request(question: Question) -> str:
    return (
        f"A request has {question.tiles:,} tile{'s' * (question.tiles != 1)}, "
        f"{question.prompt_tokens:,} prompt tokens and "
        f"{question.embedding_bytes / 1e6:,.1f} MB of embeddings. An encoder needs "
        f"{encoder_bytes(question) / GIB:.1f} GiB, and a decoder:"
    )


def _memory_table(plan: Plan) -> str:
    def row(decoder: Decoder) -> list[str]:
        each = decoder.capacity.requests_per_second / decoder.ranks
        verdict = "does not fit" if not decoder.fits else figure(each) if each else "too slow"
        weights = f"{decoder.weight_bytes / GIB:.1f}"
        return [str(decoder.ranks), weights, f"{decoder.kv_tokens:,}", verdict]

    header = ["TP", "Weights of a rank (GiB)", "KV cache (tokens)", "Requests/s for each rank"]
    return markdown([header, *map(row, plan.candidates)])


def _name(gpu: Gpu | None) -> str:
    return gpu.name if gpu else "CPU"


def _tiers(plan: Plan) -> list[tuple[str, int, str, Capacity]]:
    question, fleet = plan.question, plan.apart
    ranks = f"{fleet.decoder.ranks} {_name(question.gpu)} (TP {fleet.decoder.ranks})"
    tiers = [
        ("gateways", plan.gateways, "1 core", Capacity(1 / plan.gateway_seconds, "its core")),
        ("decoders", fleet.decoders, ranks, fleet.decoder.capacity),
    ]
    if fleet.encoders:
        each = f"1 {_name(question.encoder_gpu)}, {plan.encoder_cores} cores"
        each = each if question.encoder_gpu else "as measured"
        tiers.insert(1, ("encoders", fleet.encoders, each, encoder_capacity(question)))
    return tiers


def _tier_table(plan: Plan) -> str:
    rows = [["Tier", "Replicas", "Each has", "Requests/s of each", "Limited by", "Busy"]]
    for name, count, each, capacity in _tiers(plan):
        most = capacity.requests_per_second
        busy = plan.question.request_rate / (count * most)
        rows.append([name, f"{count:,}", each, figure(most), capacity.limit, f"{busy:.0%}"])
    return markdown(rows)


def _latency(plan: Plan) -> str:
    fleet = plan.apart
    return (
        f"Estimated means: {1e3 * fleet.first_token_seconds:,.0f} ms to the first token, then "
        f"{figure(1e3 * fleet.token_seconds)} ms for each, with {figure(fleet.batch)} answers "
        "running on a decoder."
    )


def _traffic(plan: Plan) -> str:
    if not (fleet := plan.apart).encoders:
        return ""
    total = 8e-9 * plan.question.embedding_bytes * plan.question.request_rate
    return (
        f"Encoders send decoders {figure(total)} Gbit/s: {figure(total / fleet.encoders)} from "
        f"each, and {figure(total / fleet.decoders)} to each."
    )


def _bottleneck(plan: Plan) -> str:
    most, name, limit = min(
        (count * capacity.requests_per_second, name, capacity.limit)
        for name, count, _, capacity in _tiers(plan)
    )
    return f"The first bottleneck is the {name}, at {figure(most)} requests/s, limited by {limit}."


def _sharing(plan: Plan) -> str:
    question, apart, sharing = plan.question, plan.apart, plan.sharing
    if not apart.encoders or (question.encoder_gpu and not question.gpu):
        return ""
    if not sharing:
        return "An encoder on each decoder's GPU would not fit, or would miss the goals."
    unit, ranks = _name(question.gpu), sharing.decoder.ranks
    each = figure(sharing.decoder.capacity.requests_per_second)
    text = (
        f"Sharing, as {sharing.decoders:,} of `tilewire serve --tp {ranks} --encoders {ranks}`, "
        f"takes {sharing.gpus:,} {unit}, at {each} requests/s for each server. That is"
    )
    saved = sharing.gpus - apart.decoder_gpus  # of the decoders' kind, by encoders of their own
    if question.encoder_gpu != question.gpu and saved > 0:
        other, share = _name(question.encoder_gpu), saved / apart.encoders
        return f"{text} cheaper if one {other} costs over {share:.0%} of one {unit}."
    verdict = "cheaper" if saved < apart.encoders else "no cheaper"
    return f"{text} {verdict} than the {apart.gpus:,} of separate tiers."
