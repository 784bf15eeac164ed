"""The ways to ask for a structured output over HTTP: OpenAI's, vLLM's two, and LMDeploy's."""

import json
from collections.abc import Iterator
from typing import Any

from tilewire.errors import Reason, RequestError, quoted
from tilewire.v1.inference_pb2 import StructuredOutputs
from tilewire_gateway.fields import Fields

_Named = tuple[str, StructuredOutputs]  # with the field that asked for it

_KINDS: dict[str, Any] = {"json": (str, dict), "regex": str, "choice": list}
# vLLM's own class has these, and clients send it whole.
_NEUTRAL = {
    name: [False]
    for name in ("disable_fallback", "disable_any_whitespace", "disable_additional_properties")
}


def read_form(body: Fields) -> _Named | None:
    forms = [*_response_format(body), *_structured_outputs(body), *_by_kind(body, "guided_")]
    if len(forms) > 1:
        names = [name for name, _ in forms]
        raise RequestError(
            Reason.INVALID_REQUEST,
            f"{' and '.join(names)} each give the answer a form; keep one",
            names[-1],
        )
    return forms[0] if forms else None


def _response_format(body: Fields) -> Iterator[_Named]:
    if not (value := body.take("response_format", dict)):
        return
    fields = Fields(value, "response_format")
    kind = fields.take("type", str, required=True)
    if kind == "json_object":
        yield "response_format", StructuredOutputs(json_object=True)
    elif kind == "json_schema":
        wrapper = fields.nested("json_schema")
        schema = wrapper.take("schema", dict, required=True)
        wrapper.refuse_the_rest(ignored=("name", "description", "strict"))
        yield "response_format", _form(wrapper, "schema", "json", schema)
    elif kind == "regex_schema":
        yield "response_format", _form(fields, kind, "regex", fields.take(kind, str, required=True))
    elif kind != "text":
        raise fields.invalid("type", f"is {quoted(kind)}; use text, json_object or json_schema")
    fields.refuse_the_rest()


def _structured_outputs(body: Fields) -> Iterator[_Named]:
    fields = body.nested("structured_outputs")
    yield from _by_kind(fields)
    if fields.take("json_object", bool):
        yield f"{fields.path}json_object", StructuredOutputs(json_object=True)
    fields.refuse_the_rest(neutral=_NEUTRAL)


def _by_kind(fields: Fields, prefix: str = "") -> Iterator[_Named]:
    for kind, types in _KINDS.items():
        name = prefix + kind
        if (value := fields.take(name, types)) is not None:
            yield fields.path + name, _form(fields, name, kind, value)


def _form(fields: Fields, name: str, kind: str, value: Any) -> StructuredOutputs:
    form = StructuredOutputs()
    if kind == "choice":
        form.choice.SetInParent()
        fields.store(form.choice, "options", value, name)
    elif kind == "regex":
        fields.store(form, "regex", value, name)
    else:  # unsorted, since the answer's keys come in the schema's order
        text = value if isinstance(value, str) else json.dumps(value)
        fields.store(form, "json_schema", text, name)
    return form
