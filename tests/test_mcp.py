import subprocess
import sys
from pathlib import Path

import pytest
from helpers import as_number, use

import manyways as mw
import manyways.blocking as blocking
from manyways.testing import ToolCall

# One worker takes them all, so that the server starts once.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mcp")]

COMMAND = [sys.executable, Path(__file__).with_name("mcp_server.py")]


@pytest.fixture(scope="module")
def url():
    with subprocess.Popen([*COMMAND, "http"], stdout=subprocess.PIPE, text=True) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
        process.kill()


@pytest.mark.parametrize("over", ["stdio", "http"])
async def test_an_agent_uses_a_real_servers_tools(over, url):
    arguments = {"item": "nails", "boxes": 2}, {"item": "glue"}, {"boxes": "some"}
    calls = [*(ToolCall("stock_count", a) for a in arguments), ToolCall("catalogue")]
    lm = use([calls, ToolCall("order", {"item": "nails"}), ToolCall("finish", {"answer": "1"})])
    async with mw.mcp_tools(COMMAND if over == "stdio" else url) as tools:
        agent = mw.ReAct("question -> answer", tools=tools)
        counted, missing, invalid, long, ordered, _ = mw.details(await agent("q")).trajectory
    offered = lm.requests[0].body["tools"][0]["function"]
    assert (offered["description"], offered["parameters"]["required"]) == (
        "How many are in stock.",
        ["item"],
    )
    assert (counted.observation, ordered.observation, invalid.failed) == ("24", "ordered", True)
    assert "no such item: glue" in missing.observation
    assert long.observation.endswith("[trimmed: 20,000 of 100,000 characters shown]")
    with pytest.raises(mw.ConfigurationError, match="'order' has side effects"):
        mw.BestOfN(agent, 2, as_number)


def test_every_kind_of_content_reaches_the_model(url):
    expected = {
        "no parts": "Nothing found.",
        "blank": "Nothing found.",
        "empty file": "Nothing found.",
        "image": '["[image 1]"]',
        "captioned": '["a cat", "[image 1]"]',
        "pdf": '["[file 1]"]',
        "drawing": "[image/svg+xml content, which cannot be shown]",
        "sound": "[audio/wav content, which cannot be shown]",
        "link": "file:///x",
    }
    lm = use([[ToolCall("find"), *(ToolCall("look", {"at": at}) for at in expected)], "done"])
    with blocking.mcp_tools(url) as tools:
        steps = mw.details(blocking.ReAct("q -> a", tools=tools)("q")).trajectory
    assert [step.observation for step in steps[:-1]] == ["Nothing found.", *expected.values()]
    shown = [message["content"][0] for message in lm.requests[1].messages[-3:]]
    assert [part["type"] for part in shown] == ["image_url", "image_url", "file"]
    assert shown[0]["image_url"]["url"] == "data:image/png;base64,iVBORw0KGgo="


async def test_the_blocks_own_error_comes_out_as_itself(url):
    with pytest.raises(KeyError):
        async with mw.mcp_tools(url):
            raise KeyError


def test_the_blocking_face(url):
    use([ToolCall("shop_order", {"item": "x"}), "done"], stream=False)
    with blocking.mcp_tools(url, prefix="shop_", side_effects=False) as tools:
        pred = blocking.BestOfN(
            mw.ReAct("q -> a", tools=tools), 2, lambda a, p: 1, 1, concurrency=1
        )("q")
    assert mw.details(pred).trajectory[0].observation == "ordered"


@pytest.mark.parametrize(
    ("approval", "expected"),
    [
        (True, [True] * 5),
        (["order"], [False, False, True, False, False]),
        ({"stock.count", "shop_order"}, [True, False, True, False, False]),
    ],
)
def test_which_tools_need_approval(url, approval, expected):
    with blocking.mcp_tools(url, prefix="shop_", side_effects=False, approval=approval) as tools:
        assert [tool.approval for tool in tools] == expected
        assert [tool.side_effects for tool in tools] == expected


def test_a_paused_call_is_resumed_on_a_new_connection(url):
    use([ToolCall("order", {"item": "x"}), "done"])
    with pytest.raises(mw.Paused) as caught, blocking.mcp_tools(url, approval=["order"]) as tools:
        blocking.ReAct("q -> a", tools=tools)("q")
    [call] = caught.value.calls
    assert (call.tool, call.args) == ("order", {"item": "x"})
    with blocking.mcp_tools(url, approval=["order"]) as tools:
        pred = blocking.ReAct("q -> a", tools=tools).resume(caught.value.state, {call.id: True})
    assert mw.details(pred).trajectory[0].observation == "ordered"


@pytest.mark.parametrize(
    ("approval", "words"), [(["ordre"], "'ordre', but the server's tools"), ("order", "a list")]
)
def test_approval_that_names_no_tool_is_refused(url, approval, words):
    with pytest.raises(mw.ConfigurationError, match=words):
        blocking.mcp_tools(url, approval=approval).__enter__()


def test_a_server_that_does_not_start():
    with pytest.raises(mw.ConfigurationError, match="no-such-program"):
        blocking.mcp_tools(["no-such-program"]).__enter__()


def test_an_error_shows_no_secret_from_the_url(url):
    wrong = url.replace("://", "://ann:SECRET@") + "/nowhere?key=SECRET"
    with pytest.raises(mw.ConfigurationError, match="/nowhere") as caught:
        blocking.mcp_tools(wrong).__enter__()
    assert "SECRET" not in str(caught.value)
