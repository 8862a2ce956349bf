"""Use each extra where it is installed alone, and where it is missing. Run it from .venv."""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import openpyxl
import pyarrow.parquet

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from redis_server import MISSING, PROGRAM, RedisServer  # noqa: E402

START = """
import sys, manyways as mw, manyways.blocking
from manyways.testing import FakeLM, local_model
mw.configure(lm=FakeLM({"a": "yes"}))
ask = mw.Predict("q -> a")
"""
USES = {
    # Without the extra there is no program to give, and the extra must be named all the same.
    "dspy": "mw.from_dspy(print)\nimport dspy\n"
    "assert mw.from_dspy(dspy.Predict('q -> a')).sync(q='?').a == 'yes'",
    "local": "with local_model() as lm:\n mw.Predict('q -> a: bool', lm=lm).sync('Is ice cold?')",
    "mcp": "with mw.blocking.mcp_tools([sys.executable, MCP_SERVER]) as tools:\n assert tools",
    "otel": "mw.instrument(opentelemetry=True); ask.sync('?')",
    "parquet": "assert list(mw.read_rows('rows.parquet')) == [{'q': 'Why?'}]",
    "ray": "import manyways.ray",  # the tests start a cluster
    "redis": "mw.configure(lm=FakeLM({'a': 1}, limits=mw.Limits(shared=REDIS))); ask.sync('?')",
    "serve": "mw.asgi({'ask': ask}); import manyways.web, uvicorn",
    "xlsx": "assert list(mw.read_rows('rows.xlsx')) == [{'q': 'Why?'}]",
}


def install(folder, extra=None):
    uv = sys.executable, "-m", "uv", "--quiet"
    target = f"{ROOT}[{extra}]" if extra else ROOT
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    # With no lock file, as a user would.
    subprocess.run(
        [*uv, "pip", "install", "--python", folder, "--reinstall-package", "manyways", target],
        check=True,
    )
    return folder / "bin/python"


def problems(extras, folder, redis):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["A2"] = "q", "Why?"
    book.save(folder / "rows.xlsx")
    pyarrow.parquet.write_table(pyarrow.table({"q": ["Why?"]}), folder / "rows.parquet")
    names = f"MCP_SERVER, REDIS = {str(ROOT / 'tests/mcp_server.py')!r}, {redis.url!r}"

    def use(python, extra):
        command = [python, "-c", f"{names}{START}{USES[extra]}"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)

    bare = install(folder / "bare")
    for extra in extras:
        print(f"== {extra}", flush=True)
        last_line = use(bare, extra).stderr.strip().rpartition("\n")[2]
        if f'pip install ".[{extra}]"' not in last_line:
            yield f"Without {extra}, the error does not name the command: {last_line}"
        if (done := use(install(folder / extra, extra), extra)).returncode:
            yield f"With only {extra}:\n{done.stderr}"


if __name__ == "__main__":
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = sys.argv[1:] or list(project["optional-dependencies"])
    if unknown := set(extras) - USES.keys():
        sys.exit(f"Add a use of {', '.join(sorted(unknown))} to USES in {__file__}.")
    if not PROGRAM:
        sys.exit(f"This {MISSING}.")
    with tempfile.TemporaryDirectory() as folder, RedisServer() as redis:
        sys.exit("\n".join(problems(extras, Path(folder), redis)) or None)
