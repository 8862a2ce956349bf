"""An agent on the OpenAI SDK, under a budget and with metrics, as written for 0.3.0."""

import asyncio

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import manyways as mw

reader = InMemoryMetricReader()
mw.instrument(metrics=MeterProvider([reader]), by_tenant=True)
lm = mw.LM("gpt-6-luna", price=(1, 4))
client = lm.openai_client()


async def answer(question):
    mw.record_cost(0.001)
    return (await client.responses.create(model=lm.model, input=question)).output_text


async def main():
    with mw.context(budget=mw.Budget(cost=1), tenant="acme"):
        return await mw.BestOfN(answer, 2, lambda args, pred: len(pred.answer))("Why?")


found = mw.details(asyncio.run(main()))
assert (found.usage.requests, found.usage.unmetered) == (2, 0)
assert found.usage.cost > 0.002
assert found.call_id
assert "acme" in reader.get_metrics_data().to_json()
