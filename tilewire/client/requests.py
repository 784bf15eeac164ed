"""From a prompt, images and options to the request on the wire."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, SupportsIndex, TypedDict, Unpack

from tilewire.client.errors import Error, invalid
from tilewire.client.images import Image, Source, image_message
from tilewire.errors import quoted
from tilewire.v1 import inference_pb2 as api


class Message(TypedDict):
    """One turn. A string is always text; name an image by a Path or an Image."""

    role: Literal["system", "user", "assistant"]
    content: str | Sequence[Source | Image]


class Options(TypedDict, total=False):
    """The fields of the same names in inference.proto, and a timeout. None leaves the default."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    min_tokens: int | None
    max_tokens: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logit_bias: Mapping[int, float] | None
    n: int | None
    logprobs: int | None
    json_schema: Mapping[str, Any] | str | None
    json_object: bool | None
    regex: str | None
    choice: Sequence[str] | None
    model: str | None
    max_dynamic_patch: int | None
    cache_salt: str | None
    return_token_ids: bool | None
    timeout: float | None


Prompt = str | Sequence[Message]
Images = Sequence[Source | Image] | Source | Image

_ROLES = {"system": api.ROLE_SYSTEM, "user": api.ROLE_USER, "assistant": api.ROLE_ASSISTANT}
_FORMS = api.StructuredOutputs.DESCRIPTOR.fields_by_name
_SAMPLING = api.SamplingParams.DESCRIPTOR.fields_by_name


class Request:
    """The arguments of one `generate`, as an item for `generate_all`."""

    def __init__(self, prompt: Prompt, images: Images = (), **options: Unpack[Options]) -> None:
        self.prompt = prompt
        self.images = images
        self.options = options


def requests_of(
    prompts: Iterable[Prompt | Request], shared: Options, concurrency: int
) -> Iterable[Request]:
    first = prompts[0] if isinstance(prompts, Sequence) and prompts else None
    if isinstance(prompts, str | Request) or (isinstance(first, Mapping) and "role" in first):
        raise invalid("generate_all takes a list of prompts; for one, call generate")
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):
        raise invalid("generate_all would ask about a table's or dict's keys; give its prompts")
    if "images" in shared:
        raise invalid("generate_all takes no images; give each prompt as Request(prompt, images)")
    if not isinstance(concurrency, SupportsIndex) or concurrency < 1:
        raise invalid(f"concurrency is {quoted(concurrency)}; it must be a whole number above 0")
    each = (one if isinstance(one, Request) else Request(one) for one in prompts)
    return (Request(one.prompt, one.images, **shared | one.options) for one in each)


def request_message(request: Request) -> api.GenerateRequest:
    """Reads files and encodes PIL images, so it must not run on an event loop."""
    message = api.GenerateRequest()
    for name, value in request.options.items():
        if name not in Options.__annotations__:
            raise invalid(f"there is no option {name!r}; use {', '.join(Options.__annotations__)}")
        if value is not None and name != "timeout":
            try:
                _set_option(message, name, value)
            except (TypeError, ValueError, AttributeError, OverflowError) as error:
                raise invalid(f"{name} cannot be {quoted(value)} ({error})") from error

    images = 0
    for role, parts in _turns(request.prompt, request.images):
        turn = message.messages.add(role=_ROLES[role])
        for part in parts:
            images += not isinstance(part, str)
            try:
                if isinstance(part, str):
                    turn.parts.add(text=part)
                elif isinstance(part, Mapping):
                    raise TypeError("a part is a string or an image here, not OpenAI's dict")
                else:
                    turn.parts.add(image=image_message(part))
            except Error as error:
                raise Error(error.code, error.reason, f"image {images}: {error}") from error
            except (TypeError, ValueError) as error:
                raise invalid(f"{quoted(part)} cannot be sent ({error}); correct it") from error
    return message


def _set_option(message: api.GenerateRequest, name: str, value: Any) -> None:
    if name in ("stop", "choice") and isinstance(value, str):
        value = [value]
    if name == "json_schema" and not isinstance(value, str):
        if not isinstance(value, Mapping):
            raise TypeError("give a dict, such as a pydantic model's model_json_schema()")
        value = json.dumps(dict(value), allow_nan=False)
    field: dict[str, Any] = {name: {"options": value} if name == "choice" else value}
    if name in _FORMS:
        if name == "json_object" and not value:
            return
        if other := message.sampling.structured_outputs.WhichOneof("form"):
            raise invalid(f"{other} and {name} each set the answer's form; give one of them")
        message.sampling.structured_outputs.CopyFrom(api.StructuredOutputs(**field))
    elif name in _SAMPLING:
        message.sampling.MergeFrom(api.SamplingParams(**field))
    else:
        message.MergeFrom(api.GenerateRequest(**field))


def _turns(prompt: Prompt, images: Images) -> list[tuple[str, list[Any]]]:
    """`images` go before the text of the last user turn."""
    turns: list[tuple[str, list[Any]]] = []
    for turn in _listed(
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    ):
        if not (
            isinstance(turn, Mapping)
            and turn.keys() == {"role", "content"}
            and turn["role"] in list(_ROLES)
            and turn["content"] is not None
        ):
            raise invalid(
                f"{quoted(turn)} is no turn; a prompt is a string, or a list of dicts that each "
                f"have a role ({', '.join(_ROLES)}) and a content, and nothing else"
            )
        turns.append((turn["role"], _listed(turn["content"])))
    if shown := [Image(one) if isinstance(one, str) else one for one in _listed(images)]:
        asked = [parts for role, parts in turns if role == "user"]
        if not asked:
            raise invalid("images were given, but no user turn to show them in; add one")
        asked[-1][:0] = shown
    return turns


def _listed(value: object) -> list[Any]:
    single = isinstance(value, str | bytes | bytearray | memoryview | Mapping | io.IOBase)
    return list(value) if isinstance(value, Iterable) and not single else [value]
