import ast
import inspect
import os
import re
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import pytest
from redis_server import MISSING, PROGRAM, RedisServer

import manyways as mw
from manyways.testing import Confident, Simulator, ToolCall

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r'^( *)```(\w*)(?: title="(.+?)")?[^\n]*\n(.*?)^\1```$', re.M | re.S)
# What the manual's commands take the reader to have.
FILES = {
    "job.py": "import manyways as mw\n"
    'mw.configure(lm=mw.LM("gpt-6-luna"))\n'
    'solve = mw.ChainOfThought("question -> answer: int")\n',
    "rows.csv": "question,truth\nWhat is 3 - 2?,1\nWhat is 6 times 7?,42\n",
}


def blocks(page):
    """Each block's language, the file that it stands for if any, and its text."""
    found = FENCE.findall(page.read_text("utf-8"))
    return [(language, name, textwrap.dedent(code)) for _, language, name, code in found]


def runs_here(language, code):
    # .ci/run runs the README's commands. Benchmarks take minutes, and have their own tests.
    elsewhere = code.startswith("python3 -m venv") or "benchmarks/" in code
    return language == "python" or (language == "sh" and not elsewhere)


def pages_with_code():
    for page in PAGES:
        code = "".join(code for language, _, code in blocks(page) if runs_here(language, code))
        marks = [pytest.mark.downloads, pytest.mark.timeout(900)] if "local_model" in code else []
        if re.search("rediss?://", code):
            marks += [pytest.mark.redis, pytest.mark.skipif(not PROGRAM, reason=MISSING)]
        if "pydantic_ai" in code:  # One worker imports the frameworks, which is slow.
            marks.append(pytest.mark.xdist_group("frameworks"))
        if code and page.name != "ray.md":  # test_ray.py runs that one, on its cluster.
            yield pytest.param(page, id=page.name, marks=marks)


@pytest.fixture
def provider(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with Simulator() as sim:
        monkeypatch.setenv("OPENAI_BASE_URL", sim.url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        yield sim


@pytest.fixture
def page_blocks(page, request):
    """With every Redis address replaced by that of a server of our own."""
    if not request.node.get_closest_marker("redis"):
        yield blocks(page)
        return
    with RedisServer() as server:
        ours = partial(re.sub, r"rediss?://[^\s/?'\"]*", server.url)
        yield [(language, name, ours(code)) for language, name, code in blocks(page)]


def shell(code):
    for name, text in FILES.items():
        if not Path(name).exists():
            Path(name).write_text(text)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", code],
        env=os.environ | path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("page", list(pages_with_code()))
@pytest.mark.slow
async def test_every_code_block_runs(page, page_blocks, provider, tmp_path, anyio_backend):
    names = {"__name__": "__main__"}
    for language, name, code in page_blocks:
        if name:
            (tmp_path / name).write_text(code, "utf-8")
        elif language == "python":
            result = eval(compile(code, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
            if inspect.iscoroutine(result):
                await result
        elif runs_here(language, code):
            shell(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes_the_tests(page):
    found = blocks(page)
    assert len(re.findall(r"^ *```", page.read_text("utf-8"), re.M)) == 2 * len(found)
    for language, name, code in found:
        assert language in ("python", "sh", "text") or name
        # Unlike manyways.ray.connect(), it would ask the clouds' metadata addresses where it is.
        assert not re.search(r"^[^#\n]*ray\.init\(", code, re.M)
        if name:
            assert any(Path(name).stem in other for _, file, other in found if not file)
        if code.startswith("python3 -m venv"):
            assert code in (ROOT / "README.md").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_the_scripts_and_options_that_a_page_names_exist(page):
    named = re.findall(
        r"python ((?:benchmarks|examples|\.ci)/\w+\.py)([^`#\n]*)", page.read_text("utf-8")
    )
    for script, arguments in named:
        assert (ROOT / script).is_file()
        for option in re.findall(r"--[a-z][\w-]*", arguments):
            assert option in run(script, "--help").stdout


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs/reference.md").read_text("utf-8"), re.M))
    modules = {path.stem for path in (ROOT / "src/manyways").glob("[a-z]*") if path.stem != "py"}
    assert listed >= {f"manyways.{name}" for name in {*mw.__all__, *modules} - {"blocking"}}
    assert [name for name in mw.__all__ if not getattr(mw, name).__doc__] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub("`[^`]*`", "", FENCE.sub("", page.read_text("utf-8")))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor and path.name != "reference.md":  # mkdocs makes that page's, and checks them.
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def run(script, *arguments):
    command = [sys.executable, "-W", "error", ROOT / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def for_the_examples(seen, request):
    """A first sentence uses its words only if one is "cat". The reviews are all called positive."""
    fields = request.schema.get("properties", {})
    if "sentence" in fields:
        words = re.search(r"\w+(, \w+)+", request.prompt)[0]
        is_good = words in seen or "cat" in words
        seen.add(words)
        return {"sentence": f"Today I saw a {words} and more." if is_good else "No."}
    if "mood" in fields:
        return Confident({"mood": "positive"}, 0.6)
    if "flowerpot" in str(request.messages):
        return "Under the flowerpot."
    if request.body.get("tools"):
        return ToolCall("search", {"query": "spare key"})
    return {"reasoning": "It is bigger.", "answer": "A horse."}


@pytest.mark.parametrize(
    ("command", "pattern"),
    [
        ("best_of_n.py", "One try +passed 1 of 10 .*Best of 8 +passed 10 of 10 "),
        ("refine.py", "Use the word 'bread'.*reward 1.00.*Answer: Today I saw a bread"),
        ("multi_chain_comparison.py", "Attempt 3: .*Answer: A horse."),
        ("react.py", "Observation: .*blue flowerpot.*Answer: Under the flowerpot."),
        ("dataset.py", r"One try: score 0\.06.*Best of 8: score 1\.000"),
        ("vote.py", "Answer: positive"),
        ("label_reviews.py --limit 20", "20 of the 20 labels are right"),
    ],
    ids=lambda value: value.split()[0],
)
@pytest.mark.slow
def test_examples_run_on_a_named_model(command, pattern, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Simulator(replies=partial(for_the_examples, set())) as sim:
        done = run(*f"examples/{command}".split(), "--model", "m", "--base-url", sim.url)
    assert done.stderr == ""
    assert re.search(pattern, done.stdout, re.S), done.stdout


@pytest.mark.slow
def test_the_waterfall_example(tmp_path):
    done = run("examples/waterfall.py", tmp_path / "run.html")
    assert (done.stderr, "attempt 0" in (tmp_path / "run.html").read_text("utf-8")) == ("", True)


@pytest.mark.parametrize("path", sorted((ROOT / "tests/frozen").glob("*.py")), ids=lambda p: p.name)
@pytest.mark.slow
def test_frozen_programs_still_run(path, provider):
    done = run(path)
    assert (done.returncode, done.stderr) == (0, "")
