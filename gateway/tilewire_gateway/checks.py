"""What makes a request invalid, whatever its prompt turns out to be."""

from tilewire.errors import Reason, RequestError
from tilewire.v1.inference_pb2 import GenerateRequest, Image

_MAX_STOP_STRINGS, _MAX_STOP_LENGTH = 32, 256
_MAX_DYNAMIC_PATCH = 256
_MAX_ANSWERS = 128


def _invalid(name: str, problem: str) -> RequestError:
    return RequestError(Reason.INVALID_REQUEST, f"{name} {problem}", name)


def check_request(request: GenerateRequest) -> None:
    sampling, stops = request.sampling, request.sampling.stop
    if len(stops) > _MAX_STOP_STRINGS or not all(0 < len(s) <= _MAX_STOP_LENGTH for s in stops):
        raise _invalid(
            "stop",
            f"takes up to {_MAX_STOP_STRINGS} strings, each of 1 to {_MAX_STOP_LENGTH} characters",
        )
    if sampling.HasField("n") and not 1 <= sampling.n <= _MAX_ANSWERS:
        raise _invalid("n", f"is {sampling.n}; it must be from 1 to {_MAX_ANSWERS}")
    if sampling.HasField("structured_outputs"):
        for name in ("stop", "ignore_eos", "min_tokens"):
            if getattr(sampling, name):
                raise _invalid(
                    name,
                    "cannot go with a structured output, whose form decides where the answer "
                    "ends; leave it out",
                )
    check_tile_budget(request)


def check_tile_budget(owner: GenerateRequest | Image) -> None:
    budget = owner.max_dynamic_patch
    if owner.HasField("max_dynamic_patch") and not 1 <= budget <= _MAX_DYNAMIC_PATCH:
        raise _invalid(
            "max_dynamic_patch", f"is {budget}; it must be from 1 to {_MAX_DYNAMIC_PATCH}"
        )
