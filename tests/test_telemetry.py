import json
import logging

import pytest
from helpers import CHAT, URL, as_number, completion, gather, qa, timed, use, virtual_clock  # noqa: F401
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import manyways as mw
from manyways.testing import Fault


async def weather(city: str):
    return "SECRET rain"


AGENT = mw.ReAct("question -> answer", tools=[weather])
STEPS = [
    {"thought": "SECRET plan", "tool": "weather", "args": {"city": "SECRET"}},
    {"thought": "", "tool": "finish", "args": {"answer": "SECRET answer"}},
]


def traced(content):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    mw.instrument(opentelemetry=provider, content=content)
    return provider.get_tracer("app"), exporter


async def test_spans_follow_the_genai_conventions():
    tracer, exporter = traced(content=False)
    timed((1, "1"), (9, "0"), max_tokens=5, price=(1, 5))
    with tracer.start_as_current_span("endpoint"):
        await mw.BestOfN(qa(), 2, as_number, 1)("q")
    spans = {span.context.span_id: span for span in exporter.get_finished_spans()}
    won, lost = (span for span in spans.values() if span.name == "chat fake")
    chain = [won]
    while chain[-1].parent:
        chain.append(spans[chain[-1].parent.span_id])
    names = [
        "chat fake",
        "invoke_workflow Predict",
        "attempt",
        "invoke_workflow BestOfN",
        "endpoint",
    ]
    assert ([span.name for span in chain], won.kind.name) == (names, "CLIENT")
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "fake",
        "gen_ai.request.temperature": 1.0,
        "gen_ai.request.max_tokens": 5,
        "gen_ai.response.finish_reasons": ("stop",),
        "server.address": "fake.invalid",
    }
    assert expected.items() <= dict(won.attributes).items()
    assert won.attributes["gen_ai.usage.input_tokens"] > 0
    assert (lost.attributes["manyways.status"], lost.status.is_ok) == ("cancelled", True)
    assert "gen_ai.usage.input_tokens" not in lost.attributes
    assert lost.attributes["manyways.estimated_cost"] > 0
    assert ("manyways.cost" in lost.attributes, "manyways.cost" in won.attributes) == (False, True)


@pytest.mark.parametrize("content", [False, True])
async def test_logs_and_spans_hold_no_text_unless_asked(content, caplog):
    caplog.set_level(logging.DEBUG, "manyways")
    _, exporter = traced(content)
    retried = Fault("server_error", "SECRET quoted", retry_after=0)
    use([retried, *STEPS, {"answer": "0"}, *["SECRET"] * 4], tool_calling="text")
    await AGENT("SECRET question")
    await mw.Refine(qa(), 2, as_number, 1)("SECRET question")
    spans = exporter.get_finished_spans()
    assert {"invoke_agent ReAct", "execute_tool weather"} <= {span.name for span in spans}
    assert [span.attributes.get("error.type") for span in spans].count("LMError") == 1
    assert '"type": "observation"' in caplog.text
    assert ("SECRET" in caplog.text, "SECRET" in str([s.to_json() for s in spans])) == (
        content,
        content,
    )


def test_a_span_has_cache_writes_and_a_refusal(respx_mock):
    _, exporter = traced(content=False)
    usage = {"prompt_tokens": 9, "prompt_tokens_details": {"cache_write_tokens": 7}}
    respx_mock.post(CHAT).mock(completion(None, usage=usage, refusal="No."))
    with pytest.raises(mw.LMError, match="refused"):
        qa(lm=mw.LM("m", base_url=URL)).sync("q")
    found = exporter.get_finished_spans()[0].attributes
    assert found["gen_ai.usage.cache_write.input_tokens"] == 7
    assert found["gen_ai.response.finish_reasons"] == ("content_filter",)


async def test_spans_and_log_records_say_whose_call_they_belong_to(caplog):
    async def call(tenant):
        with mw.context(tenant=tenant):
            return mw.details(await mw.BestOfN(qa(), 2, as_number)("q")).call_id, tenant

    caplog.set_level(logging.DEBUG, "manyways")
    _, exporter = traced(content=False)
    use([*[Fault("server_error", retry_after=0)] * 4, *[{"answer": "1"}] * 4])
    owners = set(await gather(call("ann"), call("bob")))
    assert len({call_id for call_id, _ in owners}) == 2
    spans = [span.attributes for span in exporter.get_finished_spans()]
    assert {(each["manyways.call.id"], each["manyways.tenant"]) for each in spans} == owners
    retries = [record for record in caplog.records if record.name == "manyways"]
    assert {(record.call_id, record.tenant) for record in retries} <= owners
    lines = [json.loads(r.message) for r in caplog.records if r.name == "manyways.events"]
    assert (len(retries), {(line["call_id"], line["tenant"]) for line in lines}) == (4, owners)


def measured(**options):
    """A function that gives a metric's points, by the values of some of their labels."""
    reader = InMemoryMetricReader()
    mw.instrument(metrics=MeterProvider([reader], shutdown_on_exit=False), **options)

    def points(name, *labels):
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        [metric] = [metric for metric in scope.metrics if metric.name == name]
        found = {}
        for point in metric.data.data_points:
            key = " ".join(str(point.attributes.get(label)) for label in labels)
            found[key] = point.value if hasattr(point, "value") else (point.count, point.sum)
        return found

    return points


async def test_metrics_agree_with_the_details():
    points = measured(by_tenant=True)
    plan = (1, "0"), (2, "no number"), (4, "1"), (9, "1")
    timed(*plan, price=(1, 5))
    with mw.context(tenant="acme"):
        usage = mw.details(await mw.BestOfN(qa(), 4, as_number, 1)("q")).usage
    model, status = "gen_ai.request.model", "manyways.status"
    calls = points("gen_ai.invoke_agent.duration", "gen_ai.agent.name", model, "manyways.tenant")
    assert calls == {"BestOfN fake acme": (1, 4)}
    requests = points("gen_ai.client.inference.duration", model, status)
    assert requests == {"fake completed": (3, 7), "fake cancelled": (1, 4)}
    outcomes = [f"fake {each}" for each in ("completed", "failed", "passed", "cancelled")]
    assert points("manyways.attempts", model, "manyways.outcome") == dict.fromkeys(outcomes, 1)
    tokens = "gen_ai.client.inference.usage."
    assert points(tokens + "input_tokens", "manyways.tenant") == {"acme": usage.prompt_tokens}
    assert points(tokens + "output_tokens", model) == {"fake": usage.completion_tokens}
    dollars = {"False": usage.cost, "True": usage.estimated_cost - usage.cost}
    assert points("manyways.cost", "manyways.estimated") == pytest.approx(dollars)


async def test_the_dollars_metric_has_recorded_costs():
    async def searching(question):
        mw.record_cost(0.25)
        return await qa()(question)

    points = measured(by_tenant=True)
    timed((1, "1"), price=(1, 5))
    with mw.context(tenant="acme"):
        usage = mw.details(await mw.BestOfN(searching, 1, as_number)("q")).usage
    dollars = points("manyways.cost", "gen_ai.request.model", "manyways.tenant")
    assert dollars == pytest.approx({"None acme": 0.25, "fake acme": usage.cost - 0.25})


async def test_metrics_have_the_queue_and_tools_but_no_cached_reply_and_no_tenant():
    points = measured()
    timed((2, "1"), limits=mw.Limits(concurrency=1), cache=True)
    with mw.context(tenant="acme"):
        await gather(qa()("a"), qa()("b"))
        await qa()("a")
    assert points("manyways.queue.duration", "manyways.tenant") == {"None": (2, 2)}
    assert points("gen_ai.client.inference.duration") == {"": (2, 4)}
    use(STEPS, tool_calling="text")
    await AGENT("q")
    assert points("gen_ai.execute_tool.duration", "gen_ai.tool.name") == {"weather": (1, 0)}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"opentelemetry": "yes"}, "a tracer provider"),
        ({"opentelemetry": ""}, "a tracer provider"),
        ({"opentelemetry": TracerProvider}, "a tracer provider"),
        ({"metrics": TracerProvider(shutdown_on_exit=False)}, "a meter provider"),
        ({"by_tenant": True}, "metrics, which are off"),
    ],
)
def test_instrument_names_what_is_wrong(options, words):
    with pytest.raises(mw.ConfigurationError, match=words):
        mw.instrument(**options)
