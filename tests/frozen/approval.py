"""A refund that waits for approval, and one that has waited since the state's first version."""

import json
from decimal import Decimal
from pathlib import Path

import manyways.blocking as mw
from manyways.testing import FakeLM, ToolCall

FINISH = ToolCall("finish", {"reply": "Refunded."})
paid = {}


def look_up(order: str) -> str:
    return "It cost 19.90."


def refund(order: str, dollars: Decimal) -> str:
    paid[mw.Tool.call_id()] = f"{order} {dollars}"
    return "Paid."


billing = mw.ReAct("task -> reply", tools=[look_up, mw.Tool(refund, approval=True)])
support = mw.ReAct(
    "history: History, request, photo: Image -> reply", tools=[mw.Tool(billing, name="billing")]
)

mw.configure(lm=FakeLM([ToolCall("refund", {"order": "B2", "dollars": 5}), FINISH]))
try:
    billing(task="Refund B2.")
except mw.Paused as paused:
    (call,) = paused.calls
    assert (call.tool, call.args["order"], call.interrupted, paid) == ("refund", "B2", False, {})
    assert mw.details(paused).state == paused.state
    billing.resume(json.loads(json.dumps(paused.state)), {call.id: True})
assert paid.pop(call.id) == "B2 5"

mw.configure(lm=(lm := FakeLM(FINISH)))
state = json.loads(Path(__file__).with_name("agent-state-v1.json").read_text("utf-8"))
pred = support.resume(state, {"854fcec4aedc253c2de6534953d14b13": True})
assert (pred.reply, paid) == ("Refunded.", {"854fcec4aedc253c2de6534953d14b13": "A1 19.90"})
inner, outer = (json.dumps(request.messages) for request in lm.requests)
assert all(part in inner for part in ("Refund A1.", "It cost 19.90.", "THINKING", "Paid."))
assert all(part in outer for part in ("Hello", "It broke.", "data:image/gif"))
assert len(mw.details(pred).history) == 6
