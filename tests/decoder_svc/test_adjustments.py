import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    LogitsProcessorList,
    MinNewTokensLengthLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
)

from tests.support.ranks import load_rank
from tilewire.model.opening import open_model
from tilewire.sampling import Sampling
from tilewire_decoder.adjustments import Adjustments
from tilewire_decoder.runner import Runner
from tilewire_decoder.sampler import Row, sample
from tilewire_decoder.scheduling.request import Request
from tilewire_decoder.scheduling.step import Chunk
from tilewire_kernels.reference import Kernels

SIZE = 8
TOKEN = st.integers(0, SIZE - 1)
LOGITS = torch.linspace(-2, 2, SIZE)


def worked_out_afresh(sampling, prompt, answer):
    processors = LogitsProcessorList(
        [
            RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
            MinNewTokensLengthLogitsProcessor(
                len(prompt), sampling.min_tokens, [*sampling.stop_token_ids]
            ),
        ]
    )
    (logits,) = processors(torch.tensor([prompt + answer]), LOGITS[None].clone())
    counts = torch.tensor(answer, dtype=torch.int64).bincount(minlength=SIZE)
    biases = torch.tensor([sampling.logit_bias.get(token, 0.0) for token in range(SIZE)])
    penalties = sampling.presence_penalty * (counts > 0) + sampling.frequency_penalty * counts
    return logits + biases - penalties


@given(
    sampling=st.builds(
        Sampling,
        max_tokens=st.just(99),
        temperature=st.just(0),
        min_tokens=st.integers(0, 4),
        repetition_penalty=st.sampled_from([1.0, 0.5, 3.0]),
        presence_penalty=st.sampled_from([0.0, -1.0, 0.7]),
        frequency_penalty=st.sampled_from([0.0, -0.2, 0.3]),
        stop_token_ids=st.frozensets(TOKEN, min_size=1, max_size=3),
        logit_bias=st.dictionaries(TOKEN, st.sampled_from([-5.0, 1.5]), max_size=3),
    ),
    prompt=st.lists(TOKEN, min_size=1, max_size=5),
    additions=st.lists(st.lists(TOKEN, max_size=3), min_size=1, max_size=6),
)
def test_a_table_that_follows_an_answer_gives_the_logits_of_a_fresh_count(
    sampling, prompt, additions
):
    context = list(prompt)
    adjustments = Adjustments(sampling, context, len(prompt))
    for tokens in additions:
        context += tokens
        adjustments.follow(len(context))
        answer, logits = context[len(prompt) :], LOGITS.repeat(2, 1)
        rows = [Row(sampling, 0), Row(sampling, len(answer), adjustments=adjustments)]
        sample(logits, rows, Kernels(torch.float32))
        assert logits[0].equal(LOGITS)
        torch.testing.assert_close(logits[1], worked_out_afresh(sampling, prompt, answer))


class Counted(list):
    reads = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.reads += len(found) if isinstance(index, slice) else 1
        return found

    def __iter__(self):
        self.reads += len(self)
        return super().__iter__()


def test_a_decode_step_reads_only_the_newest_token_of_a_long_context(tiny):
    runner = Runner(load_rank(open_model(str(tiny))))
    sampling = Sampling(999, min_tokens=999, repetition_penalty=2, frequency_penalty=1)
    request, blocks = Request([1] * 200, sampling, generated=[2] * 100), range(10)
    request.tokens = context = Counted(request.tokens)
    request.adjustments = Adjustments(sampling, context, 200)
    (first,) = runner.run([Chunk(request, 0, 300, blocks, [], samples=True)])
    context.append(first.token)
    context.reads = 0
    runner.run([Chunk(request, 300, 301, blocks, [], samples=True)])
    assert 0 < context.reads <= 2  # for the model, and for the penalties
