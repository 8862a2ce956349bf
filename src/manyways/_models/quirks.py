"""What one model has refused, so that later requests leave it out."""

import logging
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from .._errors import ContextWindowError
from .._protocols import Default, Json, Message, Request, ToolsRefused
from .faults import Fault
from .providers import Endpoint

_log = logging.getLogger("manyways")

_FORMAT = re.compile(
    r"response.?format|json.?(?:schema|object|mode)|schema|text\.format|output_config"
    r"|structured.output|grammar|guided",
    re.I,
)
_TOOLS = re.compile(
    r"\btools?\b|tool.(?:choice|call|use)|function.call|/v1/responses|--jinja", re.I
)
_UNSUPPORTED = re.compile("support|requires|not implemented|conversion failed|parse grammar", re.I)
# Body keys that a wire format adds by itself, with the words that refuse them.
_EXTRAS = {
    "stream_options": re.compile("stream_options|include_usage"),
    "include": re.compile(r"encrypted.content|['\"]include\\?['\"]", re.I),
    "top_logprobs": re.compile("top.logprobs"),
    "store": re.compile(r"['\"]store\\?['\"]"),
}
_MARKS = re.compile("breakpoint|cach(?:e|ing)", re.I)
_OLD_LIMIT = re.compile(r"(?:unsupported|unrecognized|unknown)[^.]{0,40}max_tokens", re.I)
_LOGPROBS = re.compile(r"(?<!top.)logprobs")
_SIGNED = re.compile("thinking|signature|encrypted.content", re.I)
_LATE_SYSTEM = "a system message in mid-conversation"
_SYSTEM_FIRST = re.compile(r"role\W+system|system\W+(?:role|message)", re.I)
_SCHEMA, _ANY_JSON, _PROMPT_ONLY = range(3)


class Quirks:
    def __init__(self, endpoint: Endpoint, native_tools: bool) -> None:
        self._endpoint = endpoint
        self._native_tools = native_tools
        self._dropped: set[str] = set()
        self._reported: set[str] = set()
        self._formats: dict[str, int] = {}
        self._refused_tools: set[tuple[str, ...]] = set()
        # What a budget's limit on the reply is called on Chat Completions.
        self.limit_name = endpoint.provider.cap or "max_tokens"

    @property
    def lessons(self) -> int:
        """A number that grows with everything learned."""
        return len(self._dropped) + len(self._refused_tools) + sum(self._formats.values())

    def check_tools(self, request: Request) -> None:
        if request.tools and (not self._native_tools or _tools(request) in self._refused_tools):
            raise ToolsRefused

    def adapt(self, request: Request) -> Request:
        self.check_tools(request)
        if self._dropped:
            params = {
                name: value
                for name, value in request.params.items()
                if not (name in self._dropped and isinstance(value, Default))
            }
            request = replace(request, params=params)
        if not self.takes(_LATE_SYSTEM):
            request = replace(request, messages=_system_first(request))
        if request.schema:
            first = _SCHEMA if self._endpoint.provider.takes_schemas else _ANY_JSON
            level = self._formats.get(request.schema.key, first)
            if level != _SCHEMA:
                request = replace(request, schema=None, any_json=level == _ANY_JSON)
        return request

    def trim(self, body: Json, params: Mapping[str, Any]) -> Json:
        return {k: v for k, v in body.items() if k not in self._dropped or k in params}

    def takes(self, choice: str) -> bool:
        return choice not in self._dropped

    def give_up(self, choice: str) -> None:
        if self.takes(choice):
            _log.info(
                "%s does not work well with %s, so that is turned off", self._endpoint, choice
            )
            self._drop(choice, warn=False)

    def report_left_out(self, name: str) -> None:
        if name not in self._reported:
            self._reported.add(name)
            _log.warning("%s does not take %s here, so it is not sent", self._endpoint, name)

    def rename_limit(self, added: Collection[str], fault: Fault) -> bool:
        """Learn that a model takes only OpenAI's newer name for a limit that we have `added`."""
        if "max_tokens" not in added or not _OLD_LIMIT.search(fault.said):
            return False
        self.limit_name = "max_completion_tokens"
        return True

    def repair(
        self, request: Request, sent: Request, body: Json, ours: Collection[str], fault: Fault
    ) -> Request | None:
        """Learn from a refusal. Returns the request to try next, or None if nothing would help.

        `ours` names what the request did only by our choice: "marks" and "streaming".
        """
        status = fault.error.status
        said = fault.said
        # llama.cpp and Ollama answer 500 to some things that they do not support.
        refused = status in (400, 404, 422) or (status in (500, 501) and _UNSUPPORTED.search(said))
        if not refused or isinstance(fault.error, ContextWindowError):
            return None
        for name, value in sent.params.items():
            if isinstance(value, Default) and name in said.lower():
                self._drop(name, warn=True)
                return request
        if _SIGNED.search(said) and any(message.echo for message in request.messages):
            # Signed thinking is bound to the turns before it, which trimming may have changed.
            return replace(request, messages=[replace(m, echo=None) for m in request.messages])
        if sent.params.get("logprobs") and _LOGPROBS.search(said):
            # On Responses it is an item of `include`, which must stay for the reasoning in it.
            fault.error.permanent = True
            return None
        for name, words in _EXTRAS.items():
            if name in body and name not in sent.params and words.search(said):
                self._drop(name, warn=False)
                return request
        if "marks" in ours and _MARKS.search(said):
            self.give_up("marks")
            return request
        param = (fault.detail or {}).get("param")
        if param in list(sent.params) and not (sent.tools and param == "reasoning_effort"):
            fault.error.permanent = True  # the user's own choice, which no attempt will change
            return None
        if _SYSTEM_FIRST.search(said) and list(sent.messages) != _system_first(sent):
            self.give_up(_LATE_SYSTEM)
            return request
        # Tools that the caller wrote in OpenAI's form may be at fault, and must not affect others.
        if sent.tools and not sent.tools[0].raw and _TOOLS.search(said):
            _log.info("%s refuses native tools; describing them in the prompt", self._endpoint)
            self._refused_tools.add(_tools(request))
            return request
        if request.schema and (sent.schema or sent.any_json) and _FORMAT.search(said):
            _log.info("%s refuses the response format; trying a simpler one", self._endpoint)
            key = request.schema.key
            level = _ANY_JSON if sent.schema else _PROMPT_ONLY
            self._formats[key] = max(level, self._formats.get(key, level))
            return request
        return None

    def _drop(self, name: str, *, warn: bool) -> None:
        if name not in self._dropped:
            self._dropped.add(name)
            if warn:
                warnings.warn(
                    f"{self._endpoint} refuses the strategy's default {name}, so none is sent. "
                    f"Pass {name}=None to the strategy to save the refused requests.",
                    stacklevel=2,
                )


def _system_first(request: Request) -> list[Message]:
    return sorted(request.messages, key=lambda message: message.role not in ("system", "developer"))


def _tools(request: Request) -> tuple[str, ...]:
    return tuple(tool.name for tool in request.tools)
