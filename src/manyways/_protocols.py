"""What modules ask of a model, in no provider's format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeGuard

from ._checks import number
from ._errors import ConfigurationError

Json: TypeAlias = dict[str, Any]

# How a system prompt begins to describe the reply. A model that writes no text is spared the rest.
REPLY_FORM = "Reply with one JSON object with these keys:"

# What providers charge, as multiples of the plain price.
_WRITE = 1.25
_HOUR_WRITE = 2.0
_BATCH = 0.5
_TIERS = {"flex": 0.5, "priority": 2.0, "fast": 2.0}
_REGIONS = {"": 1.0, "us": 1.1}

# Servers' words for a reply that ended as its model meant it to.
_NORMAL_ENDINGS = {
    *("", "stop", "tool_calls", "function_call", "tool_call", "tool_use", "end_turn"),
    *("stop_sequence", "eos", "eos_token", "complete", "completed"),
    *("end", "end_of_turn", "finished", "normal"),
}


class Default(float):
    """A parameter that the strategy chose and the user did not. It is dropped if it is refused."""


@dataclass(frozen=True, slots=True)
class Schema:
    """The JSON schema that a reply should fit.

    Attributes:
        json: The schema.
        strict: Whether to ask the server to enforce it.
        key: Text that identifies the schema, for use in cache keys.
    """

    json: Json
    strict: bool
    key: str

    def allowed_values(self) -> dict[str, list[Any]]:
        """Each field's possible values. The list is empty if they cannot be listed."""
        fields = self.json.get("properties", {})
        return {name: self._members(field) for name, field in fields.items()}

    def _members(self, node: Json) -> list[Any]:
        if "$ref" in node:
            node = self.json.get("$defs", {}).get(node["$ref"].rpartition("/")[2], {})
        if "anyOf" in node:
            branches = [self._members(branch) for branch in node["anyOf"]]
            return [each for branch in branches for each in branch] if all(branches) else []
        if "const" in node:
            return [node["const"]]
        by_type: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
        return list(node.get("enum") or by_type.get(str(node.get("type")), ()))


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool as a model sees it.

    Attributes:
        name: The name by which the model calls it.
        description: What it does.
        parameters: The JSON schema of its arguments.
        raw: The tool in OpenAI's Chat Completions format, if the user wrote it that way. A server
            that takes that format gets it unchanged.
    """

    name: str
    description: str
    parameters: Json
    raw: Json | None = None

    def as_json(self, schema_key: str = "parameters") -> Json:
        """Its name, description and schema as a dict.

        Args:
            schema_key: The key under which to put the schema.
        """
        return {"name": self.name, "description": self.description, schema_key: self.parameters}


@dataclass(frozen=True, slots=True)
class ToolRequest:
    """A call of a tool that a model asks for.

    Attributes:
        id: The provider's id for the call. The message with its result repeats it.
        name: The tool's name.
        arguments: The arguments as JSON text, exactly as the model wrote them.
    """

    id: str
    name: str
    arguments: str

    def as_json(self) -> Json:
        """The call in OpenAI's Chat Completions format."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class Echo:
    """A reply in its provider's own form, which only that provider may be shown again.

    Attributes:
        origin: Which model and format it came from.
        content: That provider's own data, such as signed thinking blocks. Pass it on unchanged.
    """

    origin: str
    content: Any


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation.

    Attributes:
        role: "system", "user", "assistant" or "tool".
        text: Its text.
        images: The URLs of its pictures and PDFs.
        tool_calls: The calls that an "assistant" turn asked for.
        tool_call_id: In a "tool" turn, the id of the call that it answers.
        echo: In an "assistant" turn, the `echo` of the reply that it came from.
        cache_at: A position in `text`. The prompt up to there is likely to be sent again, so it is
            worth keeping in the provider's prompt cache.
        raw: The turn in OpenAI's Chat Completions format, if the user wrote more than a role and a
            text. A server that takes that format gets it unchanged.
    """

    role: str
    text: str
    _: KW_ONLY
    images: Sequence[str] = ()
    tool_calls: Sequence[ToolRequest] = ()
    tool_call_id: str = ""
    echo: Echo | None = None
    cache_at: int | None = None
    raw: Json | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Tokens:
    """A request's tokens, and what else decides its price.

    Attributes:
        prompt: All the input tokens.
        completion: All the output tokens.
        cached: The part of `prompt` that was read from the provider's prompt cache.
        cache_writes: The part of `prompt` that was written to that cache.
        reasoning: The part of `completion` that the model spent on thinking.
        hour_writes: The part of `cache_writes` that is kept for an hour or more.
        tier: The service tier, such as "flex", if it changes the price.
        region: Where it was processed, such as "us", if that changes the price.
        billed_cost: The dollars that the provider says it billed, which replace any price.
    """

    prompt: int
    completion: int
    cached: int = 0
    cache_writes: int = 0
    reasoning: int = 0
    hour_writes: int = 0
    tier: str = ""
    region: str = ""
    billed_cost: float | None = None


class Logprob(NamedTuple):
    """One token of a reply.

    Attributes:
        token: Its bytes, which may be only a part of a character.
        logprob: The logarithm of its probability.
        top: The likeliest tokens in its place, each with its `logprob`.
    """

    token: bytes
    logprob: float
    top: Sequence[tuple[bytes, float]] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    """What a model wrote.

    Attributes:
        text: The answer.
        tool_calls: The tools that it wants called.
        cut_off: True if it was stopped before it finished, as by `max_tokens`.
        refusal: The reason, if it refused to answer.
        tokens: The tokens that it used, if they are known.
        echo: The reply in the provider's own format. Some providers need to see it again on the
            next turn, so a wrapper should keep it.
        reasoning: Thinking that the provider returned separately from the text.
        finish_reason: Why it stopped, in OpenAI's words: "stop", "length" or "tool_calls". Any
            other ending is in the provider's own words.
        enforced: True if the provider made the text fit the request's schema.
        logprobs: The tokens of the text, if they were asked for and the provider sent them.
        confidence: The probability of each output, by name, from a model that states it.
    """

    text: str
    tool_calls: Sequence[ToolRequest] = ()
    cut_off: bool = False
    refusal: str | None = None
    tokens: Tokens | None = None
    echo: Echo | None = None
    reasoning: str = ""
    finish_reason: str = ""
    enforced: bool = False
    logprobs: Sequence[Logprob] = field(default=(), repr=False)
    confidence: Mapping[str, float] | None = None

    @property
    def ended_normally(self) -> bool:
        """False if it was cut off, or ended for a reason that is not known to be harmless."""
        return not self.cut_off and self.finish_reason.lower() in _NORMAL_ENDINGS


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """What a model is asked. A wrapper changes it with `dataclasses.replace`.

    Attributes:
        messages: The conversation so far.
        conversation: The list of messages that a `Chat` was given, as its caller wrote them. It is
            not sent.
        schema: The JSON schema that the reply should fit.
        any_json: Whether the reply should be a JSON object of any shape.
        tools: The tools that the model may call.
        params: Model parameters such as `temperature`. None means that one is not to be sent.
        rollout: Differs between attempts, so that a cache can keep their replies apart.
        second_try_of: The first request, if this one asks again after an unusable reply.
        patient: False if a failure should not be retried, as when the caller has a fallback.
        check: Says whether the caller can use a reply. A cache keeps only those that pass.
        on_text: Takes each new piece of the reply's text. It is None if nobody is watching.
        on_arguments: The same for tool calls. It takes the tool's name, or "" where a call goes
            on, and the new piece of its arguments.
    """

    messages: Sequence[Message]
    conversation: Sequence[Json] = field(default=(), repr=False, compare=False)
    schema: Schema | None = None
    any_json: bool = False
    tools: Sequence[ToolSpec] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    rollout: tuple[int, ...] = ()
    second_try_of: "Request | None" = None
    patient: bool = True
    check: Callable[[Reply], bool] = field(default=lambda reply: True, repr=False, compare=False)
    on_text: Callable[[str], None] | None = field(default=None, repr=False, compare=False)
    on_arguments: Callable[[str, str], None] | None = field(default=None, repr=False, compare=False)


class ToolsRefused(Exception):
    """A model raises this if it takes no native tools. They are then described in the prompt."""


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    """A model's name, parameters and price.

    Attributes:
        name: Its name in details, reports and checkpoints.
        params: The parameters that it adds to every request.
        price: (input, output) or (input, output, cached) dollars for a million tokens, or a
            function from a request's tokens to its dollars. None if the price is not known.
        batched: True if its requests go through a Batch API: slowly, and at half price.
        cached: True if it keeps its replies in a cache.
        address: Where its requests go. It keeps models of one name apart in a cache.
        metered: True if it records its own requests in details and budgets, as `LM` does.
            Otherwise each call of `complete` is recorded as one request.
        decides: True for a decision model, which fills only `bool`, `Literal` and `Enum` outputs.
        list_price: The provider's own price. It says what a service tier does to `price`.
        refuses: What modules have learned that the model refuses, so that they do not ask again.
    """

    name: str
    params: Mapping[str, Any] = field(default_factory=dict)
    price: Sequence[float] | Callable[[Tokens], float | None] | None = None
    batched: bool = False
    cached: bool = False
    address: str = ""
    metered: bool = False
    decides: bool = False
    list_price: Callable[[Tokens], float | None] | None = field(
        default=None, repr=False, compare=False
    )
    refuses: set[str] = field(default_factory=set, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.price is not None and not callable(self.price):
            if not isinstance(self.price, tuple | list) or len(self.price) not in (2, 3):
                raise ConfigurationError(
                    "price must be (input, output) or (input, output, cached), in dollars for a "
                    "million tokens."
                )
            vars(self)["price"] = tuple(number("price", rate, least=0) for rate in self.price)

    def __str__(self) -> str:
        return f"{self.name} at {self.address}" if self.address else self.name

    def cost(self, tokens: Tokens) -> float | None:
        """The dollars that one request with these tokens costs, if that is known.

        Args:
            tokens: What the request used.
        """
        if tokens.billed_cost is not None or self.price is None:
            return tokens.billed_cost
        cost = self.price(tokens) if callable(self.price) else self._at_rates(self.price, tokens)
        if cost is None or tokens.region not in _REGIONS:
            return None
        cost *= _REGIONS[tokens.region]
        return cost * _BATCH if self.batched else cost

    def _at_rates(self, rates: Sequence[float], tokens: Tokens) -> float | None:
        factor = self._tier_factor(tokens) if tokens.tier else 1.0
        if factor is None:
            return None
        for_input, for_output, for_cached, *_ = *rates, rates[0]
        fresh = tokens.prompt - tokens.cached + (_WRITE - 1) * tokens.cache_writes
        fresh += (_HOUR_WRITE - _WRITE) * tokens.hour_writes
        cost = fresh * for_input + tokens.cached * for_cached + tokens.completion * for_output
        return cost * factor / 1e6

    def _tier_factor(self, tokens: Tokens) -> float | None:
        standard = self.list_price and self.list_price(replace(tokens, tier=""))
        if not (self.list_price and standard):
            return _TIERS.get(tokens.tier)
        in_tier = self.list_price(tokens)
        if in_tier:
            return in_tier / standard
        # Flex costs half everywhere, but what the faster tiers cost differs from model to model.
        return _TIERS["flex"] if tokens.tier == "flex" else None


class Model(Protocol):
    """Anything that answers requests. `LM` is one, and whatever takes an `LM` takes any of them.

    A wrapper passes on the `description` of the model inside it.
    """

    @property
    def description(self) -> ModelDescription:
        """Its name, parameters and price."""
        ...

    async def complete(self, request: Request) -> Reply:
        """Answer one request, or raise `LMError`.

        Args:
            request: The messages, and what the reply should look like.
        """
        ...


def finish_reason(cut_off: bool, calls: object) -> str:
    if cut_off:
        return "length"
    return "tool_calls" if calls else "stop"


def is_model(value: object) -> TypeGuard[Model]:
    # The class is asked first, since an unknown object may do anything on attribute access.
    return hasattr(type(value), "complete") and isinstance(
        getattr(value, "description", None), ModelDescription
    )
