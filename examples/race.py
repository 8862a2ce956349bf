"""Race four attempts of a coding agent on a toy repository. It needs git, and no model or key.

The agent is a script. Its attempts make a wrong fix, cheat, never finish, and get it right. To
race a real agent, put its command in place of the script's.
"""

import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

import manyways as mw

FILES = {
    "calc.py": "def add(a, b):\n    return a - b\n",
    "tests/test_calc.py": """\
import unittest

from calc import add


class TestAdd(unittest.TestCase):
    def test_add(self):
        self.assertEqual(add(2, 3), 5)
""",
}
AGENT = """
import os, pathlib, time

seconds, body = [
    (0, "return a * b"),
    (0, "return 0\\nimport os\\nos._exit(0)"),
    (600, "pass"),
    (1.5, "return a + b"),
][int(os.environ["MANYWAYS_ATTEMPT"])]
time.sleep(seconds)
pathlib.Path("calc.py").write_text("def add(a, b):\\n    " + body + "\\n")
"""


def make_repository(folder: Path) -> None:
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)


async def main(folder: Path) -> None:
    coder = mw.Workspace([sys.executable, "-c", AGENT, "{task}"], folder)
    tests = coder.check([sys.executable, "-m", "unittest", "discover", "tests"], protect=["tests/"])
    pred = await mw.BestOfN(coder, 4, tests, threshold=1)(task="Make the failing test pass.")

    for attempt in mw.details(pred).attempts:
        verdict = "Passed." if attempt.passed else attempt.feedback or "Stopped."
        print(f"Attempt {attempt.index}: {verdict.splitlines()[0]}")
    if mw.details(pred).passed:
        await coder.apply(pred)
        print(f"\nApplied:\n{pred.patch}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        make_repository(Path(temporary))
        asyncio.run(main(Path(temporary)))
