"""What each hosted provider takes, and what it charges."""

import json

import httpx
import pytest
from helpers import completion, failure, qa
from wire_samples import check_request, claude, response, served

import manyways as mw

AZURE = "https://team.services.ai.azure.com"
TOOLS = [{"type": "function", "function": {"name": "stock", "parameters": {"type": "object"}}}]
NO_OPS = {"frequency_penalty": 0, "presence_penalty": 0.0, "stop": [], "logit_bias": {}}
PDF = "data:application/pdf;base64,JVBERi0="


def sent(model, api, messages="Hi", base_url=None, **params):
    """The body that Chat sends, checked against the SDK of the API that it should use."""
    bodies = served(response(api, False, text="Hello"), model=model, base_url=base_url)
    assert mw.Chat(**params).sync(messages).text == "Hello"
    check_request(api, bodies[0])
    return bodies[0]


@pytest.mark.parametrize(
    ("model", "params", "api", "kept"),
    [
        ("gpt-6-luna", NO_OPS, "responses", set()),
        ("gpt-6-luna", {"seed": 0}, "chat", {"seed"}),
        ("gpt-6-luna", {"tools": TOOLS, **NO_OPS}, "responses", {"tools"}),
        ("gpt-5.6", {"tools": TOOLS, "seed": 1, "stop": "x"}, "responses", {"tools"}),
        ("gpt-6-luna", {"tools": TOOLS, "presence_penalty": 1}, "responses", {"tools"}),
        ("gpt-5.4", {"tools": TOOLS, "seed": 1}, "chat", {"tools", "seed"}),
        ("anthropic/claude-haiku-5-5", {"seed": 1, "user": "u", **NO_OPS}, "anthropic", set()),
        ("anthropic/claude-opus-4-7", {"temperature": 0, "top_p": 1}, "anthropic", set()),
        ("anthropic/claude-sonnet-5-5", {"parallel_tool_calls": False}, "anthropic", set()),
        ("anthropic/claude-sonnet-5-5", {"reasoning_effort": "none"}, "anthropic", set()),
    ],
)
def test_only_what_an_api_takes_is_sent(model, params, api, kept):
    assert sent(model, api, **params).keys() & params.keys() == kept


def test_a_parameter_that_would_have_mattered_is_reported_once(caplog):
    served(claude("Hello"), model="anthropic/claude-haiku-5-5", temperature=0, presence_penalty=0)
    for _ in range(2):
        mw.Chat().sync("Hi")
    assert ["temperature" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("model", ["claude-haiku-4-5-20251001", "claude-sonnet-4-20250514"])
def test_an_older_claude_still_gets_a_temperature_that_it_takes(model):
    bodies = served(claude("Hello"), model=f"anthropic/{model}")
    mw.Chat(temperature=1.5, top_p=0.9).sync("Hi")
    assert (bodies[0]["temperature"], "top_p" in bodies[0]) == (1, False)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [("none", {"type": "none"}), ("required", {"type": "any", "disable_parallel_tool_use": True})],
)
def test_a_tool_choice_on_anthropic(choice, expected):
    options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    assert sent("anthropic/claude-haiku-5-5", "anthropic", **options)["tool_choice"] == expected


def test_json_mode_has_its_word_in_the_input():
    form = {"type": "json_object"}
    body = sent("gpt-6-luna", "responses", system="Use JSON.", response_format=form)
    assert "JSON" in json.dumps(body["input"])


def conversation(roles):
    names = {"s": "system", "u": "user", "a": "assistant", "d": "developer"}
    return [{"role": names[role], "content": str(i)} for i, role in enumerate(roles)]


@pytest.mark.parametrize(
    ("model", "roles", "top", "turns"),
    [
        ("claude-opus-5-5", "suaus", "0", "u1 a2 u3 s4"),
        ("claude-haiku-5-5", "sudau", "0", "u1 s2 a3 u4"),
        ("claude-sonnet-5-5", "suasu", "0", "u1 a2 u4 s3"),
        ("claude-opus-5-5", "ssuas", "0\n\n1\n\n4", "u2 a3"),
        ("claude-sonnet-5", "suasu", "0\n\n3", "u1 a2 u4"),
        ("claude-opus-4-7", "suasu", "0\n\n3", "u1 a2 u4"),
    ],
)
def test_a_later_system_message_keeps_its_place_where_it_may(model, roles, top, turns):
    body = sent(f"anthropic/{model}", "anthropic", conversation(roles))
    placed = " ".join(turn["role"][0] + turn["content"][0]["text"] for turn in body["messages"])
    assert (body["system"], placed) == (top, turns)


def test_a_server_that_refuses_a_later_system_message_gets_it_at_the_top():
    refusal = failure(400, "role 'system' is not supported on this model")
    bodies = served(refusal, claude("Hello"), api="anthropic")
    for _ in range(2):
        mw.Chat().sync(conversation("sus"))
    assert [body["system"] for body in bodies] == ["0", "0\n\n2", "0\n\n2"]


@pytest.mark.parametrize(
    ("api", "part", "expected"),
    [
        (
            "responses",
            {"image_url": {"url": "https://a.test/b", "detail": "low"}},
            {"detail": "low"},
        ),
        ("responses", {"file": {"filename": "a.pdf", "file_data": PDF}}, {"filename": "a.pdf"}),
        ("responses", {"file": {"file_id": "file-1"}}, {"file_id": "file-1"}),
        ("chat", {"input_audio": {"data": "AA==", "format": "wav"}}, {"type": "input_audio"}),
        ("anthropic", {"file": {"filename": "a.pdf", "file_data": PDF}}, {"title": "a.pdf"}),
        ("anthropic", {"file": {"file_id": "f"}}, {"source": {"type": "file", "file_id": "f"}}),
    ],
)
def test_a_part_is_sent_as_it_was_given(api, part, expected):
    model = "anthropic/claude-haiku-5-5" if api == "anthropic" else "gpt-6-luna"
    body = sent(model, api, [{"role": "user", "content": [{"type": next(iter(part)), **part}]}])
    (turn,) = body.get("input") or body["messages"]
    assert turn["content"][0].items() >= expected.items()


@pytest.mark.parametrize(
    ("model", "base_url"),
    [
        ("azure/claude-haiku-5-5", AZURE),
        ("anthropic/my-deployment", f"{AZURE}/anthropic/"),
        ("my-deployment", f"{AZURE}/anthropic/v1"),
    ],
)
def test_claude_on_foundry_gets_messages(model, base_url, monkeypatch):
    def answer(request):
        return claude(f"{request.url} {request.headers['x-api-key']}")

    monkeypatch.setenv("ANTHROPIC_API_KEY", "wrong")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure")
    for key in "azure", "foundry":
        served(answer, model=model, base_url=base_url, api_key=None)
        assert mw.Chat().sync("Hi").text == f"{AZURE}/anthropic/v1/messages {key}"
        monkeypatch.setenv("ANTHROPIC_FOUNDRY_API_KEY", "foundry")


@pytest.mark.parametrize(
    ("model", "base_url", "name"),
    [("gemini/m", None, "Gemini"), ("together/m", None, "Together"), ("claude", AZURE, "Foundry")],
)
def test_a_batch_api_of_another_kind_is_refused_by_name(model, base_url, name):
    lm = mw.LM(model, base_url=base_url)
    with pytest.raises(mw.ConfigurationError, match=f"{name} has neither"):
        lm.update(batch_api=True)
    assert not lm.description.batched


def cost(model, stated=None, **options):
    """The cost of a request whose reply has `stated` in it."""
    usage = {"input_tokens": 1000, "output_tokens": 100}
    if model.startswith("anthropic/"):
        reply = claude('{"answer": "ok"}', usage=usage | (stated or {}))
    else:
        usage = {"prompt_tokens": 1000, "completion_tokens": 100}
        reply = httpx.Response(200, json=completion(usage=usage).json() | (stated or {}))
        options["api"] = "chat"
    base_url = AZURE if model.startswith("azure/") else None
    served(reply, model=model, **{"base_url": base_url, "price": None, **options})
    return mw.details(qa().sync("q")).usage.cost


OPUS = "anthropic/claude-opus-5-5"
FLASH = "gemini/gemini-4-neon"


@pytest.mark.parametrize(
    ("model", "price", "asked", "stated", "factor"),
    [
        (OPUS, None, {"speed": "fast"}, {"speed": "fast"}, 2),
        (OPUS, None, {"speed": "fast"}, {"speed": "standard"}, 1),
        (OPUS, (1, 5), {"speed": "fast"}, {}, 2),
        (OPUS, None, {}, {"inference_geo": "us", "speed": "fast"}, 2.2),
        (OPUS, (1, 5), {"inference_geo": "us"}, {}, 1.1),
        (OPUS, None, {}, {"inference_geo": "not_available", "service_tier": "standard"}, 1),
        (OPUS, None, {}, {"inference_geo": "mars"}, None),
        ("anthropic/claude-haiku-5-5", None, {}, {"speed": "fast"}, None),
        (FLASH, None, {"service_tier": "priority"}, {}, 1.8),
        (FLASH, (1, 5), {"service_tier": "priority"}, {}, 1.8),
        (FLASH, None, {"service_tier": "flex"}, {"service_tier": "standard"}, 1),
        ("gemini/gemini-3.8-flash", (1, 5), {"service_tier": "priority"}, {}, None),
        ("gemini/gemini-3.8-flash", (1, 5), {"service_tier": "flex"}, {}, 0.5),
        ("azure/gpt-6-luna", None, {}, {"service_tier": "priority"}, None),
        ("gpt-6-luna", None, {"service_tier": "priority"}, {"service_tier": "default"}, 1),
        ("gpt-6-luna", None, {}, {"service_tier": "ultrafast"}, None),
        ("gpt-6-luna", (1, 5), {}, {"service_tier": "ultrafast"}, None),
    ],
)
def test_a_tier_or_region_is_priced_as_billed_or_not_at_all(model, price, asked, stated, factor):
    expected = factor and pytest.approx(factor * cost(model, price=price))
    assert cost(model, stated, price=price, **asked) == expected


def test_a_cap_reserves_for_the_speed_that_is_asked_for():
    limits = []
    for params in {}, {"speed": "fast"}:
        bodies = served(claude("Hello"), model=OPUS, base_url=None, price=None, **params)
        with mw.context(budget=mw.Budget(cost=0.02)):
            mw.Chat().sync("Hi")
        limits.append(bodies[0]["max_tokens"])
    assert limits[1] == pytest.approx(limits[0] / 2, rel=0.05)


@pytest.mark.parametrize("price", [None, (0.1, 0.5)])
def test_a_twelve_hour_cache_write_costs_double(price):
    body = response("responses", False, text="Hello").json()
    lasting = {"ttl_12h_tokens": 600, "ttl_30m_tokens": 400}
    written = {"cache_write_tokens": 1000, "cache_write_tokens_details": lasting}
    body["usage"] = {"input_tokens": 1000, "input_tokens_details": written}
    served(httpx.Response(200, json=body), model="gpt-6-luna", base_url=None, price=price)
    assert mw.details(mw.Chat().sync("Hi")).usage.cost == pytest.approx(
        (400 * 0.125 + 600 * 0.2) / 1e6
    )


def test_addresses(monkeypatch):
    assert mw.LM("mistral/large", api_key="k").base_url == "https://api.mistral.ai/v1"
    assert mw.LM("sglang/m").base_url == "http://localhost:30000/v1"
    assert mw.LM("mistral/large", base_url="http://127.0.0.1:9/v1").model == "mistral/large"
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:9/gateway")
    assert mw.LM("anthropic/m").base_url == "http://127.0.0.1:9/gateway/v1"


async def test_a_seed_does_not_let_openai_store_the_prompt():
    bodies = served(completion(), base_url=None, seed=1)
    await qa()("Q")
    assert bodies[0]["store"] is False
