"""A client's request for a chat completion, read and checked."""

from contextlib import aclosing
from typing import Annotated, Any, Literal

import anyio
import pydantic
import pydantic_core
from pydantic import Field
from starlette.requests import Request

from .._protocols import Json
from .errors import Refusal

MOST_BYTES = 20 * 2**20
READ_SECONDS = 60
# These would change the bill or the model. Each is refused unless it has a value listed here.
_OWNERS_CHOICE: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "service_tier": ("auto", "default"),
    "modalities": (["text"],),
    **dict.fromkeys(("models", "provider", "route", "base_url", "api_base"), ()),
    **dict.fromkeys(("reasoning", "reasoning_effort", "prediction", "audio"), ()),
    **dict.fromkeys(("web_search_options", "plugins"), ([],)),
}
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class _Strict(pydantic.BaseModel, strict=True):
    pass


class _Function(_Strict):
    name: str


class _Tool(_Strict):
    """Only the client's own functions are allowed, since a provider charges for its tools."""

    type: Literal["function"]
    function: _Function


class _Schema(_Strict):
    shape: Json = Field(alias="schema")


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class _Options(_Strict):
    """Everything that may be passed on to the provider."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    max_tokens: pydantic.PositiveInt | None = None
    max_completion_tokens: pydantic.PositiveInt | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    logit_bias: dict[str, pydantic.FiniteFloat] | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    response_format: _Format | None = None


class Body(_Options):
    model: str
    messages: list[Json] = Field(min_length=1, fail_fast=True)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


async def read_body(request: Request) -> tuple[Body, Json]:
    """The checked body, and the options in it exactly as the client wrote them."""
    # A web page may send a form or plain text to any address without asking first, but not JSON.
    kind = request.headers.get("content-type", "").partition(";")[0]
    if kind.strip().lower() != "application/json":
        raise Refusal(415, "not_json", "Send the body with `Content-Type: application/json`.")
    try:
        # This parser refuses more than 200 levels of nesting.
        data = pydantic_core.from_json(await _bytes_of(request), allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(400, "invalid_json", f"The body cannot be read as JSON: {error}.") from None
    if not isinstance(data, dict):
        raise Refusal(400, "invalid_json", "The body must be a JSON object.")
    for name, allowed in _OWNERS_CHOICE.items():
        if data.get(name) not in (None, *allowed):
            message = f"`{name}` would change the model or the bill, which the server's owner sets."
            raise Refusal(400, "unsupported_parameter", message, name)
    try:
        body = Body.model_validate(data)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        message = f"Invalid `{'.'.join(map(str, first['loc']))}`: {first['msg']}."
        raise Refusal(400, "invalid_value", message, str(first["loc"][0])) from None
    if body.response_format and body.response_format.type == "text":  # That is the default.
        del data["response_format"]
    given = [name for name in _Options.model_fields if data.get(name) not in (None, [], {})]
    return body, {name: data[name] for name in given}


async def _bytes_of(request: Request) -> bytearray:
    too_large = Refusal(413, "request_too_large", f"The body is over {MOST_BYTES // 2**20} MiB.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MOST_BYTES:
        raise too_large
    received = bytearray()
    with anyio.move_on_after(READ_SECONDS):
        async with aclosing(request.stream()) as chunks:
            async for chunk in chunks:
                received += chunk
                if len(received) > MOST_BYTES:
                    raise too_large
        return received
    raise Refusal(408, "request_timeout", f"The body did not arrive within {READ_SECONDS} s.")
