"""A scripted confidence, as log-probabilities or as a decision model's answers."""

import json
import math
from collections.abc import Mapping
from typing import Any

from .._errors import ConfigurationError
from .._jsonable import jsonable
from .._protocols import Json, Tokens
from ._script import Confident, Request

# What OpenAI reports for a token that is all but impossible.
_LEAST_LOGPROB = -9999.0


def add_logprobs(body: Json, scripted: Confident, request: Request) -> None:
    """Put log-probabilities in a reply's body, if the request asked for them."""
    if not (request.wants_confidence and isinstance(scripted.reply, str | Mapping)):
        return
    if request.api == "chat":
        body["choices"][0]["logprobs"] = {"content": _tokens(scripted), "refusal": None}
    elif request.api == "responses":
        body["output"][0]["content"][0]["logprobs"] = _tokens(scripted)


def _tokens(scripted: Confident) -> list[Json]:
    """One token for each output's value, and sure ones between them."""
    if isinstance(scripted.reply, str):
        return [_token(scripted.reply, scripted.of("answer"))]
    tokens = [_token("{", 1)]
    for index, (name, value) in enumerate(jsonable(scripted.reply).items()):
        separator = ", " if index else ""
        tokens.append(_token(f"{separator}{json.dumps(name)}: ", 1))
        tokens.append(_token(json.dumps(value), scripted.of(name)))
    return [*tokens, _token("}", 1)]


def _token(text: str, probability: float) -> Json:
    logprob = math.log(probability) if probability else _LEAST_LOGPROB
    token = {"token": text, "bytes": list(text.encode(errors="replace")), "logprob": logprob}
    return token | {"top_logprobs": [token]}


def decision(scripted: Confident, request: Request, tokens: Tokens) -> Json:
    """The body of a reply from `/decisions`. An output that the script leaves out is refused."""
    if not isinstance(scripted.reply, Mapping):
        raise ConfigurationError(f"A decision model's reply is a dict; got {scripted.reply!r}.")
    values = jsonable(scripted.reply)
    answers = []
    for question in request.body["questions"]:
        name = question["name"]
        answer = {"type": "refusal"}
        if name in values:
            answer = _answer(question, values[name], scripted.of(name))
        answers.append({"name": name, **answer})
    usage = {
        "input_tokens": tokens.prompt,
        "input_tokens_details": {
            "cached_tokens": tokens.cached,
            "cache_write_tokens": tokens.cache_writes,
        },
        "output_tokens": 0,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": tokens.prompt,
    }
    return {"model": request.body["model"], "answers": answers, "usage": usage}


def _answer(question: Json, value: Any, confidence: float) -> Json:
    if question["type"] == "predicate":
        return {"type": "predicate", "probability": confidence if value else 1 - confidence}
    choice = value if isinstance(value, bool) else str(value)
    others = [each["value"] for each in question["choices"] if each["value"] != choice]
    shares = {choice: confidence} | dict.fromkeys(others, (1 - confidence) / len(others))
    listed = [{"value": each, "probability": share} for each, share in shares.items()]
    return {"type": "choice", "choice": choice, "confidence": confidence, "probabilities": listed}
