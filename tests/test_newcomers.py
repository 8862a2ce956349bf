"""Things that people try first."""

import logging
import random
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

import manyways as mw
from manyways import web


def test_a_folder_with_binary_files_and_links(tmp_path, caplog):
    notes, shared = tmp_path / "notes", tmp_path / "shared"
    for folder in notes / "sub", shared:
        folder.mkdir(parents=True)
    for path in notes / "sub/a.md", shared / "b.md", tmp_path / "private.md":
        path.write_text("tides")
    (notes / "photo.txt").write_bytes(b"tides " + random.Random(0).randbytes(2000))
    (notes / "scan.pdf").write_text("tides")
    links = {"alias": notes / "sub", "team": shared, "too": shared, "up": tmp_path, "gone.md": "no"}
    for name, target in links.items():
        (notes / name).symlink_to(target)
    (shared / "back").symlink_to(notes)
    with caplog.at_level(logging.INFO, "manyways"):
        assert mw.BM25.from_folder(notes)("tides", 9) == ["[sub/a.md] tides", "[team/b.md] tides"]
    logged = {Path(record.args[0]).name: record.levelname for record in caplog.records}
    assert logged == {"photo.txt": "WARNING", "gone.md": "WARNING"} | dict.fromkeys(
        ["alias", "back", "scan.pdf", "too", "up"], "INFO"
    )


@pytest.mark.parametrize("search", [mw.Retrieve(k=2), mw.BM25(["tides"])], ids=repr)
def test_a_retriever_as_a_tool(search):
    tool = mw.Tool(search)
    assert (tool.name, tool.desc.startswith("Search for")) == ("search", True)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("toDict", "mw.as_dict(pred)."),
        ("items", "mw.as_dict(pred)."),
        ("reward", "mw.details(pred).reward."),
        ("usage", "mw.details(pred).usage."),
        ("get_lm_usage", "mw.details(pred).usage."),
        ("other", "it has: answer."),
    ],
)
def test_a_missing_field_says_what_to_write(name, advice):
    with pytest.raises(AttributeError) as caught:
        getattr(mw.Prediction(answer="yes"), name)
    assert str(caught.value).endswith(advice)


def test_a_dspy_signature_is_named_briefly():
    dspy = pytest.importorskip("dspy")

    class Triage(dspy.Signature):
        ticket: str = dspy.InputField()
        queue: str = dspy.OutputField()

    with pytest.raises(mw.ConfigurationError) as caught:
        mw.Predict(Triage)
    assert "mw.from_dspy(dspy.Predict(Triage))" in str(caught.value)
    assert len(str(caught.value)) < 200


async def test_the_disconnect_watcher_raises_errors_as_themselves():
    request = SimpleNamespace(receive=anyio.sleep_forever, body=anyio.lowlevel.checkpoint)
    with pytest.raises(mw.BudgetExceeded):
        async with web.cancel_on_disconnect(request):
            raise mw.BudgetExceeded
