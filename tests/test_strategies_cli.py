"""Each strategy on the command line."""

import pytest
from helpers import command

from manyways.testing import Simulator


@pytest.mark.parametrize(
    "options",
    [
        "--strategy aggregate",
        "--strategy tournament --judge Shorter",
        "--strategy weighted-vote --judge Short",
        "--strategy tree-search --judge Short",
        "--strategy vote --escalate large",
    ],
)
def test_a_strategy_runs_on_the_command_line(tmp_path, options):
    (tmp_path / "rows.csv").write_text("question\nWhy?\n")

    def reply(request):
        return {
            "reasoning": "",
            "answer": str(request.index),
            "passes": True,
            "first_is_better": True,
        }

    with Simulator(replies=reply) as server:
        arguments = [
            "batch",
            "question -> answer",
            "rows.csv",
            "-o",
            "out.jsonl",
            "-n",
            "3",
            "--model",
            "m",
            "--base-url",
            server.url,
            *options.split(),
        ]
        assert command(tmp_path, *arguments, "--dry-run")[0] == 0
        assert command(tmp_path, *arguments)[0] == 0
    assert server.requests[-1].body["model"] == ("large" if "large" in options else "m")


def test_match_tells_the_values_of_a_literal_apart(tmp_path):
    (tmp_path / "rows.csv").write_text("question,prefix\nA million?,M\n")
    options = "-o out.jsonl --strategy best-of-n -n 2 --match prefix --model m --base-url"
    signature = "question -> prefix: Literal['m', 'M']"
    with Simulator(replies={"reasoning": "", "prefix": "m"}) as server:
        code, output = command(
            tmp_path, "batch", signature, "rows.csv", *options.split(), server.url
        )
    assert (code, " 0% passed" in output) == (0, True), output
