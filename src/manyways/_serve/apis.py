"""The server's two APIs: reading and checking a request, and writing the answer in its form."""

import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import anyio
import pydantic
import pydantic_core
from pydantic import Field
from starlette.requests import ClientDisconnect, Request

from .. import _openai_api
from .._protocols import Json
from .errors import APIError
from .program import Answer
from .steering import Effort

MOST_BYTES = 20 * 2**20
READ_SECONDS = 60
# These would change the bill or the model. Each is refused unless it has a value listed here.
_OWNERS_CHOICE: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "service_tier": ("auto", "default"),
    "modalities": (["text"],),
    "web_search_options": ([],),
    "plugins": ([],),
    **dict.fromkeys(("models", "provider", "route", "base_url", "api_base"), ()),
    **dict.fromkeys(("prediction", "audio"), ()),
}
# A response repeats these from its request.
_REPEATED = (
    *("instructions", "tools", "tool_choice", "parallel_tool_calls", "text"),
    *("temperature", "top_p", "max_output_tokens", "metadata"),
)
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

    @pydantic.model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("`json_schema` is missing")
        return self


class _Reasoning(_Strict, extra="forbid"):
    """Its other keys, such as a number of tokens or a dearer mode, would change the bill."""

    effort: Effort | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None
    mode: Literal["standard"] | None = None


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
    reasoning_effort: Effort | None = None


_OPTION_NAMES = frozenset(_Options.model_fields)


class Body(_Options):
    model: str
    messages: list[Json] = Field(min_length=1, fail_fast=True)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    reasoning: _Reasoning | None = None


class ChatCall:
    """One request to `/v1/chat/completions`, checked."""

    prefix = "chatcmpl-"
    # What this API calls the parameters of Chat Completions, where it differs.
    names: Mapping[str, str] = {}

    def __init__(self, data: Json) -> None:
        self.id = self.prefix + secrets.token_hex(16)
        self.body = self._checked(data)
        # These are passed on exactly as the client wrote them.
        self.options = {
            name: value
            for name, value in data.items()
            if name in _OPTION_NAMES and value not in (None, [], {})
        }
        if self.body.response_format and self.body.response_format.type == "text":
            del self.options["response_format"]  # That is the default.
        if self.body.reasoning and self.body.reasoning.effort:
            self.options["reasoning_effort"] = self.body.reasoning.effort

    def _checked(self, data: Json) -> Body:
        for name in data.keys() & _OWNERS_CHOICE:
            if data[name] not in (None, *_OWNERS_CHOICE[name]):
                message = f"`{name}` would change the model or the bill, which the owner sets."
                raise APIError(400, "unsupported_parameter", message, name)
        try:
            return Body.model_validate(data)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            name, *inside = map(str, first["loc"])
            name = self.names.get(name, name)
            message = f"Invalid `{'.'.join([name, *inside])}`: {first['msg']}."
            raise APIError(400, "invalid_value", message, name) from None

    def whole(self, answer: Answer) -> Json:
        return {
            **_openai_api.completion(answer.message, answer.tokens, answer.cut_off),
            "id": self.id,
            "created": int(time.time()),
            "model": self.body.model,
            "manyways": answer.details,
        }

    def events(self, answer: Answer) -> Iterator[Json | str]:
        whole = self.whole(answer)
        head = {name: whole[name] for name in ("id", "created", "model")}
        head["object"] = "chat.completion.chunk"
        delta = dict(answer.message)
        if "tool_calls" in delta:
            calls = enumerate(delta["tool_calls"])
            delta["tool_calls"] = [{"index": index, **call} for index, call in calls]
        yield {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        (choice,) = whole["choices"]
        ending = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
        yield {**head, "choices": [ending], "manyways": answer.details}
        if self.body.stream_options and self.body.stream_options.include_usage:
            yield {**head, "choices": [], "usage": whole["usage"]}
        yield "[DONE]"

    def failure(self, api_error: APIError) -> Iterable[Json]:
        return api_error.events()


class ResponsesCall(ChatCall):
    """One request to `/v1/responses`, served as the chat completion that asks for the same."""

    prefix = "resp_"
    names = _openai_api.RESPONSES_NAMES

    def __init__(self, data: Json) -> None:
        super().__init__(_openai_api.as_chat_request(data))
        self._repeated = {name: data[name] for name in _REPEATED if data.get(name) is not None}

    def whole(self, answer: Answer) -> Json:
        name = self.id.removeprefix(self.prefix)
        return {
            **_openai_api.response(answer.message, answer.tokens, answer.cut_off, name),
            **self._repeated,
            "id": self.id,
            "created_at": int(time.time()),
            "model": self.body.model,
            "store": False,
            "manyways": answer.details,
        }

    def events(self, answer: Answer) -> Iterator[Json | str]:
        return _openai_api.response_events(self.whole(answer))

    def failure(self, api_error: APIError) -> Iterable[Json]:
        # The SDK's stream helper takes no event before the one that opens a response.
        opening = next(_openai_api.response_events(self.whole(Answer())))
        body = api_error.body()
        # The API puts the fields at the top, but the SDK raises only for a key named "error".
        return [opening, {**body["error"], **body, "type": "error", "sequence_number": 1}]


async def read_json(request: Request) -> Json:
    # A web page may send a form or plain text to any address without asking first, but not JSON.
    kind = request.headers.get("content-type", "").partition(";")[0]
    if kind.strip().lower() != "application/json":
        raise APIError(415, "not_json", "Send the body with `Content-Type: application/json`.")
    try:
        # This parser refuses more than 200 levels of nesting.
        data = pydantic_core.from_json(await _bytes_of(request), allow_inf_nan=False)
    except ValueError as error:
        raise APIError(400, "invalid_json", f"The body cannot be read as JSON: {error}.") from None
    if not isinstance(data, dict):
        raise APIError(400, "invalid_json", "The body must be a JSON object.")
    return data


async def _bytes_of(request: Request) -> bytearray:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MOST_BYTES:
        raise _too_large()
    received = bytearray()
    with anyio.move_on_after(READ_SECONDS):
        while True:
            message = await request.receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            received += message.get("body", b"")
            if len(received) > MOST_BYTES:
                raise _too_large()
            if not message.get("more_body"):
                return received
    raise APIError(408, "request_timeout", f"The body did not arrive within {READ_SECONDS} s.")


def _too_large() -> APIError:
    return APIError(413, "request_too_large", f"The body is over {MOST_BYTES // 2**20} MiB.")
