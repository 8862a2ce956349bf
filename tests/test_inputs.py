"""What a model is shown, for inputs, demos and files as people really have them."""

import json

import pandas as pd
import pydantic
from helpers import command, qa, use

import manyways as mw
from manyways.testing import Simulator


async def test_a_demo_shows_the_keys_of_the_schema():
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(validation_alias="cityName")

    lm = use([{"cities": [{"cityName": "Oslo"}]}])
    demo = {"q": "France", "cities": [City(cityName="Paris")]}
    await mw.Predict("q -> cities: list[City]", demos=[demo])("Norway")
    assert json.loads(lm.requests[0].body["messages"][2]["content"]) == {
        "cities": [{"cityName": "Paris"}]
    }


async def test_pandas_objects_keep_their_labels_and_cells():
    lm, table = use({"answer": "ok"}), pd.DataFrame({"note": ["n" * 200]}, index=["oslo"])
    await qa()(table)
    await qa()(table["note"])
    assert all("oslo" in r.prompt and "n" * 200 in r.prompt for r in lm.requests)


def test_signatures_as_dspy_builds_them():
    signature = mw.Signature("a -> b", "Be brief.").append("c", mw.OutputField(prefix="C:"), int)
    signature = signature.prepend("d", mw.InputField()).with_updated_fields("b", desc="a word")
    assert (str(signature), signature.instructions) == ("d, a -> b, c", "Be brief.")
    assert signature.output_fields["b"].desc == "a word"
    use({"b": "x", "c": "3"})
    assert mw.Predict(signature.with_instructions("Go.")).sync("d", "a").c == 3


def test_files_in_windows_code_pages(tmp_path):
    polish, russian = "Zażółć gęślą jaźń, proszę państwa", "Москва является столицей России"
    (tmp_path / "rows.csv").write_bytes(f'text\n"{polish}"\n'.encode("cp1250"))
    (tmp_path / "note.txt").write_bytes(russian.encode("cp1251"))
    assert list(mw.read_rows(tmp_path / "rows.csv")) == [{"text": polish}]
    assert russian in mw.BM25.from_folder(tmp_path)("Москва", 1)[0]


def test_cells_are_read_as_their_types(tmp_path):
    (tmp_path / "rows.csv").write_text("tags,truth\n\"['a', 'b']\",\"2,125\"\n")
    with Simulator(replies={"reasoning": "", "answer": 2125}) as server:
        command(
            tmp_path,
            "batch",
            "tags: list[str] -> answer: int",
            "rows.csv",
            "-o",
            "out.jsonl",
            "--strategy",
            "best-of-n",
            "--match",
            "truth",
            "--model",
            "m",
            "--base-url",
            server.url,
        )
    assert json.loads((tmp_path / "out.jsonl").read_text())["reward"] == 1
    assert '["a", "b"]' in server.requests[0].prompt
