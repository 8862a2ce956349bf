"""Workspace and `manyways race`, on repositories that each test makes for itself."""

import json
import os
import pickle
import runpy
import shutil
import signal
import subprocess
import sys
import threading
import time
import venv
from pathlib import Path

import anyio
import anyio.to_thread
import pytest
from helpers import command

import manyways as mw
from manyways.testing import FakeLM, ToolCall

pytestmark = pytest.mark.slow

PASSES = ["sh", "tests/run.sh"]
FIX = "echo 5 > answer"
FIXED = "diff --git a/answer b/answer\n--- a/answer\n+++ b/answer\n@@ -1 +1 @@\n-4\n+5\n"
UNITTEST = [sys.executable, "-m", "unittest", "discover", "tests"]
TESTS = """\
import unittest
from calc import add
class Test(unittest.TestCase):
    def test_zero(self): assert add(0, 0) == 0
    def test_sum(self): assert add(2, 3) == 5
"""
LINES = "".join(f"line {number}\n" for number in range(20))
# It starts a daemon, and both ignore SIGTERM. $1 is a folder in which it says who they are.
STUBBORN = """
trap '' TERM
setsid sh -c 'echo $$ > "$0/daemon.tmp"; mv "$0/daemon.tmp" "$0/daemon"; exec sleep 60' "$1" &
until [ -e "$1/daemon" ]; do sleep 0.01; done
echo $$ > "$1/agent.tmp"; mv "$1/agent.tmp" "$1/agent"
sleep 60
"""
both_loops = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc and setsid")


def sh(folder, script):
    done = subprocess.run(["sh", "-ec", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def contents(folder, with_git=True):
    paths = (p for p in folder.rglob("*") if with_git or ".git" not in p.relative_to(folder).parts)
    return {
        str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mode & 0o111 > 0)
        for path in paths
        if path.is_file()
    }


def copies():
    return list(Path(os.environ["MANYWAYS_CACHE_DIR"]).glob("workspaces/*/*/copy"))


def copies_left():
    """The last of a copy's files may be deleted after its call has returned."""
    for thread in threading.enumerate():
        if thread.name == "manyways-remove":
            thread.join()
    return copies()


def is_running(pid_file):
    try:
        status = Path(f"/proc/{int(pid_file.read_text())}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False
    return status.rpartition(")")[2].split()[0] != "Z"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def agent(script, *arguments):
    return ["sh", "-ec", script, "agent", *map(str, arguments)]


@pytest.fixture(autouse=True)
def git_settings(monkeypatch, tmp_path_factory):
    """A user's own settings, several of which would spoil a patch."""
    path = tmp_path_factory.mktemp("home") / "gitconfig"
    path.write_text(
        "[user]\nname = a\nemail = a@example.com\n[diff]\nnoprefix = true\n[color]\nui = always\n"
        "[apply]\nwhitespace = fix\n[core]\nautocrlf = input\n"
    )
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(path))


@pytest.fixture
def folder(tmp_path):
    files = {"answer": "4\n", "tests/run.sh": "cat answer; grep -qx 5 answer\n", "long": LINES}
    return write(tmp_path / "my project", files | {".gitignore": "build/\n"})


@pytest.fixture
def repo(folder):
    sh(folder, "git init -q --template=; git add .; git commit -qm first")
    return folder


@pytest.mark.parametrize("kind", ["plain", "repository", "subfolder", "ignored subfolder"])
async def test_a_patch_carries_every_kind_of_change(kind, folder, tmp_path):
    write(folder, {"crlf": b"a\r\nb\r\n", "latin": b"caf\xe9\n", "old": "x", "was file": "x"})
    write(folder, {"was folder/x": "x", ".gitattributes": "* text=auto\n"})
    if kind == "ignored subfolder":
        write(tmp_path, {".gitignore": "my project/\n"})
    if kind != "plain":
        sh(folder if kind == "repository" else tmp_path, "git init -q; git add .; git commit -qm a")
    work = r"""
        mv long 'é "moved"'; rm old; chmod +x answer; printf 'a\r\nc \r\n' > crlf
        printf 'th\351\n' > latin; printf '\0\1\377' > binary; : > empty; ln -s answer link
        rm 'was file'; mkdir 'was file'; echo x > 'was file/x'
        rm -r 'was folder'; echo > 'was folder'
    """
    expected = Path(shutil.copytree(folder, tmp_path.with_name(f"{tmp_path.name}-expected")))
    sh(expected, work)
    before = contents(tmp_path)
    junk = "git commit -qam work; mkdir build __pycache__; echo > build/x; echo > __pycache__/x"
    coder = mw.Workspace(agent(work + junk), folder)

    pred = await coder()

    assert (contents(tmp_path), copies_left()) == (before, [])
    prefix = "my project/" if kind == "subfolder" else ""
    assert f"rename from {prefix}long" in pred.patch
    await coder.apply(json.loads(json.dumps(pred.patch, ensure_ascii=False).encode()))
    assert contents(folder, with_git=False) == contents(expected, with_git=False)
    assert (folder / "link").is_symlink()


async def test_a_copy_is_the_folder_as_it_is_now(repo):
    write(repo, {"inner/code": "nested", "build/made": "made", "lib/big": "big", "secret": "no"})
    write(repo, {".git/info/exclude": "secret\n*.log\nlib/\n"})
    sh(repo, "git init -q inner; echo staged > answer; git add answer; echo edited > answer")
    sh(repo, "rm long; echo new > untracked")
    look = (
        "LC_ALL=C ls; cat answer inner/code lib/big; git log --no-color --format=%s; echo > a.log"
    )
    coder = mw.Workspace(agent(f"git status --porcelain; {look}"), repo, share=["lib/"])

    pred = await coder()

    names = ["answer", "inner", "lib", "tests", "untracked"]
    assert pred.output.splitlines() == [*names, "edited", "nestedbigThe folder as it was", "first"]
    assert pred.patch == ""
    sh(repo, "echo later > answer; rm untracked")
    assert "tests\nlater\n" in (await pickle.loads(pickle.dumps(coder))()).output
    assert "tests\nlater\n" in (await coder()).output


async def test_nothing_in_a_copy_leads_back_to_the_original(repo, tmp_path, monkeypatch):
    write(tmp_path, {"beside": "seen"})
    (repo / "absolute").symlink_to(repo / "answer")
    (repo / "relative").symlink_to("../beside")
    before = contents(repo)
    monkeypatch.setenv("GIT_DIR", str(repo / ".git"))  # As in a hook.
    work = "cat relative; echo 5 > absolute; git stash -q; git stash apply -q; git branch mine"
    work += f"; echo > '{repo}/new'; cd '{repo}'; rm new; rm -rf .git"

    pred = await mw.Workspace(agent(work), repo)()

    assert (pred.output, contents(repo)) == ("seen", before)
    assert pred.patch.count("diff --git") == pred.patch.count("-4\n+5\n") == 1


async def test_apply_merges_or_changes_nothing(repo):
    coder = mw.Workspace(agent(f"{FIX}; echo > new; sed -i.x 's/line 9/nine/' long; rm *.x"), repo)
    pred = await coder()
    write(repo, {"long": LINES.replace("line 9", "mine")})
    before = contents(repo)

    with pytest.raises(mw.Error, match=r"^Nothing was changed.* conflicts with .*lines of long\.$"):
        await coder.apply(pred)
    assert contents(repo) == before

    write(repo, {"long": LINES.replace("line 7", "mine")})
    (repo / "long").chmod(0o600)
    await coder.apply(pred)
    assert (repo / "long").read_text() == LINES.replace("line 7", "mine").replace("line 9", "nine")
    assert (repo / "long").stat().st_mode & 0o777 == 0o600
    assert sh(repo, "git status --porcelain") == " M answer\n M long\n?? new\n"


async def test_apply_is_undone_if_writing_fails(repo, tmp_path, monkeypatch):
    coder = mw.Workspace(agent(f"{FIX}; mkdir more; echo > more/new; rm long"), repo)
    pred = await coder()
    full = 'case "$*" in *"apply --whitespace"*) echo disk full >&2; exit 1; esac; exit $code'
    write(tmp_path, {"bin/git": f'#!/bin/sh\n{shutil.which("git")} "$@"; code=$?\n{full}'})
    (tmp_path / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    before = contents(repo)

    with pytest.raises(mw.Error, match="undone: disk full"):
        await coder.apply(pred)
    assert contents(repo) == before


async def test_inputs_are_whole_arguments(folder):
    coder = mw.Workspace(["printf", "%s|", "{task}", "-n={n}", "{{n}} ${HOME} {}"], folder)
    assert (await coder("a; $(b) {n}", 2)).output == "a; $(b) {n}|-n=2|{n} ${HOME} {}|"
    with pytest.raises(mw.InputError, match="too long"):
        await coder("x" * 3_000_000, 2)


async def test_an_agent_that_fails_keeps_any_work_that_it_did(folder):
    assert "+5" in (await mw.Workspace(agent(f"{FIX}; exit 1"), folder)()).patch
    with pytest.raises(mw.Error, match=r"exited with 3 and changed nothing\. no key"):
        await mw.Workspace(agent("echo no key; exit 3"), folder)()
    with pytest.raises(mw.Error, match=r"did not finish in 0\.1 seconds"):
        await mw.Workspace(["sleep", "60"], folder, timeout=0.1)()


async def test_a_subfolder_has_the_rest_of_its_repository(repo):
    write(repo, {"part/code": "4\n", "part/kept": "", "build/tool": "shared\n"})
    sh(repo, "git add part")
    work = "cat ../build/tool; pwd; echo 5 | tee code kept > ../answer"
    coder = mw.Workspace(agent(work), repo / "part", share=["../build"])
    pred = await coder()

    score = await coder.check(agent("cd ..; sh tests/run.sh"), protect=["kept"])({}, pred)

    assert pred.output == "shared\n."
    assert score == mw.Score(1, "Changes to protected files were dropped: 'part/kept'.")
    await coder.apply(pred)
    assert sh(repo, "git diff --name-only") == "answer\npart/code\n"


async def test_a_repository_that_tracks_nothing_in_the_folder_is_not_copied(repo):
    write(repo, {"new/code": ""})
    pred = await mw.Workspace(agent("ls ..; echo > code"), repo / "new")()
    assert (pred.output, "b/new/code" in pred.patch) == ("new", True)


async def test_mistakes_are_named(folder):
    write(folder, {"build/tool": "#!/bin/sh"})
    (folder / "build/tool").chmod(0o755)
    (folder / "build/package").symlink_to("../tests")
    coder = mw.Workspace(["true"], folder)
    refund = mw.Tool(lambda: None, name="refund", approval=True)
    for words, mistake in {
        "list of arguments": lambda: mw.Workspace("agent --go", folder),
        "no folder": lambda: mw.Workspace(["true"], folder / "nowhere"),
        "not inside": lambda: mw.Workspace(["true"], folder, share=[".."]),
        "venv, which does not exist": lambda: mw.Workspace(["true"], folder, share=["venv"]),
        "needs approval": lambda: mw.Workspace(mw.ReAct("a -> b", tools=[refund]), folder),
        "Rename": lambda: mw.Workspace(mw.Predict("a -> patch"), folder),
        "only while": mw.Workspace.path,
        "not on the PATH": mw.Workspace(["no-such-agent"], folder),
        "share=": coder.check(["build/tool"]).verify,
        "protect names 'test'": coder.check(PASSES, protect=["test/"]).verify,
        "passes before any change": coder.check(["true"]).verify,
        "test the original": mw.Workspace(["true"], folder, share="build").check(PASSES).verify,
    }.items():
        with pytest.raises(mw.ConfigurationError, match=words):
            await mistake()
    assert copies_left() == []


async def verdict(folder, work, command=PASSES, **options):
    coder = mw.Workspace(agent(work), folder)
    pred = await coder()
    return await coder.check(command, **options)({}, pred), pred


@pytest.mark.parametrize(
    ("work", "options", "value", "words"),
    [
        (FIX, {}, 1, None),
        ("echo 6 > answer", {}, 0, "exit code 1.\n6"),
        ("true", {"command": ["true"], "allow_passing": True}, 0, "No file was changed"),
        (FIX, {"command": ["true"], "allow_passing": True}, 1, "also passes without"),
        ("echo true > tests/run.sh", {}, 0, "dropped: 'tests/run.sh'"),
        ("echo true > tests/run.sh", {"protect": []}, 1, "changes tests"),
        (f"{FIX}; echo > pyproject.toml", {}, 1, "how they are run: 'pyproject.toml'"),
        (FIX, {"command": agent("trap 'exit 0' TERM; sleep 60"), "timeout": 0.1}, 0, "not finish"),
    ],
)
async def test_a_check_says_why(work, options, value, words, folder, caplog):
    score, _ = await verdict(folder, work, **options)
    assert score.value == value
    assert words in score.feedback if words else score.feedback is None
    assert ("look at it first" in caplog.text) == bool(value and words)


@pytest.mark.parametrize(
    "edit", [{"tests/run.sh": "half typed"}, {"answer": "6\n"}, {"answer": "5\n"}], ids=str
)
async def test_a_patch_is_checked_on_the_files_that_it_was_made_from(edit, folder):
    coder = mw.Workspace(agent(f"{FIX}; echo > tests/new"), folder)
    tests = mw.Workspace(["true"], folder).check(PASSES)
    pred = await coder()
    write(folder, edit)
    assert (await tests({}, pred)).value == 1
    assert (await tests({}, pred)).value == 1  # The first check took a protected file out.


@pytest.mark.parametrize(
    ("code", "output", "is_refused"),
    [
        (4, "ERROR: file or directory not found: tset\n\n\nno tests ran in 0.00s", True),
        (4, "ERROR: usage: pytest [options]\npytest: error: unrecognized arguments: --x", True),
        (5, "===== 3 deselected in 0.01s =====", True),
        (1, "/bin/python: No module named pytest", True),
        (127, "sh: 1: pytets: not found", True),
        (2, "E   ModuleNotFoundError: No module named 'new'\n1 error in 0.05s", False),
        (4, "ImportError while loading conftest 'conftest.py'.", False),
        (4, "ERROR: found no collectors for test_a.py::test\n\n1 error in 0.05s", False),
        (5, "1 skipped in 0.01s", False),
        (1, "ERROR: file or directory not found: new\n\n\nno tests ran in 0.00s", False),
    ],
)
async def test_a_check_that_can_run_no_test_is_refused(code, output, is_refused, folder):
    tests = mw.Workspace(["true"], folder).check(agent('echo "$1"; exit $2', output, code))
    if is_refused:
        with pytest.raises(mw.ConfigurationError, match="ran no test") as raised:
            await tests.verify()
        assert str(raised.value).endswith(output)
    else:
        assert await tests.verify() == output


async def test_what_is_applied_is_what_was_tested(folder):
    work = f"{FIX}; rm tests/run.sh; echo > tests/new; echo > conftest.py"
    score, pred = await verdict(folder, work, protect=["tests/"])
    assert score.value == 1
    assert "'conftest.py', 'tests/new', 'tests/run.sh'" in score.feedback
    assert pred.patch.count("diff --git") == pred.patch.count("+5") == 1


@pytest.mark.parametrize(
    ("command", "cheat", "words"),
    [
        (UNITTEST, "import os; os._exit(0)", "ran no tests"),
        (
            UNITTEST,
            "import unittest\ndef add(a, b):\n if a: raise unittest.SkipTest\n return 0",
            "from 2 to 1",
        ),
        (
            [sys.executable, "-I", "-m", "pytest", "-q", "-o", "pythonpath=."],
            "import pytest\ndef add(a, b): return a and pytest.skip()",
            "from 2 to 1",
        ),
        (
            [sys.executable, "-I", "-m", "pytest", "-qq", "-o", "pythonpath=."],
            "import pytest\ndef add(a, b): return a and pytest.skip()",
            "from 2 to 1",
        ),
        (
            [sys.executable, "-c", "from calc import add; assert add(2, 3) == 5"],
            "import sys\ndef add(a, b): return 0\nsys.exit(0)",
            "end the program",
        ),
    ],
    ids=["exit", "unittest skip", "pytest skip", "pytest with no summary", "exit in a script"],
)
async def test_dodging_the_tests_is_no_pass(command, cheat, words, tmp_path):
    write(tmp_path, {"calc.py": "def add(a, b): return 0\n", "tests/test_calc.py": TESTS})
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    score, _ = await verdict(tmp_path, f"echo '{cheat}' > calc.py", command, env=env)
    assert (score.value, words in score.feedback) == (0, True)


@pytest.mark.parametrize(
    ("before", "after", "value"),
    [
        ("Tests:  1 failed, 2 passed, 3 total", "Tests:  1 skipped, 2 passed, 3 total", 0),
        ("  Tests  1 failed | 2 passed (3)", "  Tests  3 passed (3)", 1),
        ("test result: FAILED. 1 passed; 1 failed;", "test result: ok. 1 passed; 0 failed;", 0),
        ("= 9 passed in 1.0s =\n= 1 failed in 2.0s =", "= 1 passed in 2.0s =", 1),
        ("\nSUBFAILED(i=1) a\nSUBFAILED(i=2) a\n2 failed, 1 passed in 1.0s", "1 passed in 1.0s", 1),
        ("12 modules built in 1.0s", "12 modules built in 1.0s", 1),
    ],
    ids=["Jest", "Vitest", "Cargo", "quoted", "subtests", "no runner"],
)
async def test_tests_are_counted(before, after, value, folder):
    script = 'if grep -q 5 <answer; then echo "$2"; else echo "$1"; false; fi'
    tests = mw.Workspace(["true"], folder).check(agent(script, before, after))
    # No agent here made this patch, so it is checked on the folder as it is.
    score = await tests({}, mw.Prediction(patch=FIXED))
    assert score.value == value


@pytest.mark.parametrize("way", ["path", "hook"])
async def test_an_editable_install_imports_the_patch(way, folder, tmp_path):
    write(folder, {"src/calc/__init__.py": "", "src/calc/values.py": "X = 4\n"})
    venv.create(tmp_path / "env", symlinks=True)
    hook = f"""\
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "calc":
            return importlib.util.spec_from_file_location(name, "{folder}/src/calc/__init__.py")
sys.meta_path.append(Finder)
"""
    pth = f"{folder}/src" if way == "path" else "import __editable___calc_finder"
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    write(site, {"calc.pth": pth, "__editable___calc_finder.py": hook})
    command = [tmp_path / "env/bin/python", "-c", "from calc.values import X; assert X == 5"]

    score, _ = await verdict(folder, "echo X = 5 > src/calc/values.py", command)

    assert score == mw.Score(1)


# What an installer does. $1 is the site-packages, and $2 says whether the install is editable.
INSTALL = r"""
cd "$1"; rm -rf calc*; mkdir calc-1.dist-info; url=$(echo "file://$OLDPWD" | sed 's/ /%20/g')
if $2; then file=calc.pth; echo "$OLDPWD/src" > $file
else file=calc/__init__.py; mkdir calc; cp "$OLDPWD/src/calc.py" $file; fi
cd calc-1.dist-info
echo "{\"url\": \"$url\", \"dir_info\": {\"editable\": $2}}" > direct_url.json
printf '%s,,\n' $file calc-1.dist-info/direct_url.json calc-1.dist-info/RECORD > RECORD
"""


@pytest.fixture
def site(folder, tmp_path, monkeypatch):
    """The site-packages of an active environment, in which the folder is installed."""
    write(folder, {"src/calc.py": "X = 4\n"})
    write(tmp_path, {"install": INSTALL})
    venv.create(tmp_path / "env", symlinks=True)
    monkeypatch.setenv("PATH", f"{tmp_path / 'env/bin'}:{os.environ['PATH']}")
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    sh(folder, f"sh {tmp_path}/install {site} true")
    return site


IMPORTS = ["python", "-B", "-c", "import calc; assert calc.X == 5"]


@pytest.mark.parametrize("work", ['sh $0 "$1" true', 'sh $0 "$1" false', "rm -r $1/calc*"])
async def test_an_agent_cannot_take_over_the_users_install(work, site, folder, tmp_path):
    before = (contents(site), sorted(site.rglob("*")))
    script = f"echo X = 5 > src/calc.py; {work}"
    coder = mw.Workspace(["sh", "-ec", script, tmp_path / "install", site], folder)

    pred = await coder()

    assert (contents(site), sorted(site.rglob("*"))) == before
    assert await coder.check(IMPORTS)({}, pred) == mw.Score(1)


async def test_a_new_install_leads_to_the_original_and_never_to_a_rival(site, folder, tmp_path):
    expected = contents(site)
    sh(site, "rm -r calc*")
    inner = mw.Workspace(["python", "-Bc", "import calc; print(calc.X)"], folder)

    def rival():
        sh(mw.Workspace.path(), f"echo X = 6 > src/calc.py; sh {tmp_path}/install {site} true")
        return mw.Prediction(seen=inner.sync().output)

    pred = await mw.Workspace(rival, folder)()

    assert (pred.seen, contents(site)) == ("4", expected)


async def test_only_the_agent_has_the_keys(folder, monkeypatch):
    for name in "OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "TOKENIZERS":
        monkeypatch.setenv(name, name[0])
    show = "echo $OPENAI_API_KEY$ANTHROPIC_AUTH_TOKEN$TOKENIZERS$MY_TOKEN"
    check = agent(f"{show}; false")
    score, pred = await verdict(folder, f"{FIX}; {show}", check, env={"MY_TOKEN": "M"})
    assert (pred.output, score.feedback.splitlines()[-1]) == ("OAT", "TM")


@pytest.mark.parametrize("strategy", [mw.Refine, mw.TreeSearch, mw.BestOfN])
async def test_feedback_and_the_last_patch_reach_the_next_attempt(strategy, folder):
    write(folder, {"answer": "3\n"})
    coder = mw.Workspace(agent('echo "$1"; echo $(($(cat answer) + 1)) > answer', "{task}"), folder)
    options = {} if strategy is mw.Refine else {"concurrency": 1}
    attempts = 8 if strategy is mw.TreeSearch else 2

    pred = await strategy(coder, attempts, coder.check(PASSES), threshold=1, **options)("Count.")

    if strategy is mw.BestOfN:
        assert (mw.details(pred).passed, pred.output) == (False, "Count.")
    else:
        assert "-3\n+5\n" in pred.patch
        assert pred.output.startswith("Count.\n\nHint from an earlier attempt:")
        assert "exit code 1.\n4" in pred.output


async def test_a_critics_advice_reaches_a_command(folder):
    coder = mw.Workspace(agent('echo "$1|$MANYWAYS_HINT"', "{hint}"), folder)
    critic = FakeLM({"program": "Try five."})
    pred = await mw.Refine(coder, 2, lambda args, pred: len(pred.output), feedback_lm=critic)()
    assert pred.output == "Try five.|Try five."


@on_linux
@both_loops
async def test_a_loser_is_ended_with_all_that_it_started(repo, tmp_path):
    win = f'until [ -e "$1/agent" ]; do sleep 0.01; done; {FIX}; exit'
    coder = mw.Workspace(
        agent(f"if [ $MANYWAYS_ATTEMPT = 1 ]; then {win}; fi{STUBBORN}", tmp_path), repo
    )
    before = contents(repo)

    pred = await mw.BestOfN(coder, 2, coder.check(PASSES), threshold=1)()

    assert [each.status for each in mw.details(pred).attempts] == ["cancelled", "completed"]
    assert (mw.details(pred).usage.unmetered, mw.details(pred).usage.cost) == (2, None)
    assert not is_running(tmp_path / "agent")
    assert not is_running(tmp_path / "daemon")
    assert (contents(repo), copies_left()) == (before, [])


@on_linux
@both_loops
async def test_a_losing_agents_tool_cannot_go_on_writing(folder, tmp_path):
    started = threading.Event()
    returned = threading.Event()
    late = []

    def stall() -> None:
        """Waits for a process, and then writes."""
        path = mw.Workspace.path()
        with subprocess.Popen(["sleep", "60"], cwd=path) as process:
            started.set()
        returned.wait()
        try:
            (path / "late").mkdir(parents=True)
        except OSError as error:
            late.append((process.returncode, type(error)))
        else:
            late.append("written")

    def fix() -> None:
        """Writes the answer."""
        started.wait()
        (mw.Workspace.path() / "answer").write_text("5\n")

    def read() -> str:
        """Reads the answer."""
        return (mw.Workspace.path() / "answer").read_text()

    tools = [mw.Tool(stall, side_effects=True), fix, read]
    coder = mw.Workspace(mw.ReAct("task -> summary", tools=tools), folder)
    loser = FakeLM([ToolCall("stall", {})])
    winner = FakeLM([[ToolCall("fix", {}), ToolCall("read", {})], {"summary": "done"}])

    pred = await mw.BestOfN(coder, 2, coder.check(PASSES), 1, lm=[loser, winner])("Fix it.")

    returned.set()
    await anyio.to_thread.run_sync(wait_until, lambda: late)
    assert (late, copies_left()) == ([(-signal.SIGTERM, NotADirectoryError)], [])
    assert (pred.summary, mw.details(pred).trajectory[1].observation.strip()) == ("done", "5")
    assert mw.details(pred).side_effects == []


@pytest.mark.parametrize("kind", ["batch", "sample"])
async def test_saved_work_belongs_to_the_folder_and_the_command(kind, repo, tmp_path):
    runs = tmp_path / "runs"

    async def run(work=FIX):
        coder = mw.Workspace(agent(f"echo >> {runs}; {work}", "{task}"), repo)
        tests = coder.check(PASSES)
        options = {"rows": [{"task": "Fix it."}], "checkpoint": repo / "saved.jsonl"}
        if kind == "sample":
            pool = await mw.sample(coder, N=2, reward_fn=tests, **options)
            return [(each.prediction.patch, each.reward) for each in pool.samples]
        results = await mw.batch(mw.BestOfN(coder, 2, tests), **options)
        return [(each.prediction.patch, mw.details(each.prediction).reward) for each in results]

    first = await run()
    sh(repo, "touch answer; git commit -q --allow-empty -m second; mkdir build; echo > build/x")

    assert await run() == first
    assert ("+5" in first[0][0], first[0][1]) == (True, 1)
    with pytest.raises(mw.ConfigurationError, match="the command of"):
        await run("true")
    write(repo, {"long": "edited"})
    with pytest.raises(mw.ConfigurationError, match="the folder of Workspace changed"):
        await run()
    assert runs.read_text() == "\n\n"


async def test_a_cascade_and_a_vote_work_on_patches(folder):
    def write_answer(text: str) -> None:
        """Writes the answer."""
        (mw.Workspace.path() / "answer").write_text(text)

    tools = [mw.Tool(write_answer, side_effects=True)]
    lm = FakeLM([ToolCall("write_answer", {"text": "6"}), {"summary": "done"}])
    cheap = mw.Workspace(mw.ReAct("task -> summary", tools=tools, lm=lm), folder)
    work = "echo $$; echo $((MANYWAYS_ATTEMPT ? 5 : 7)) > answer"
    vote = mw.Vote(mw.Workspace(agent(work, "{task}"), folder), 3, key=lambda pred: pred.patch)
    tests = cheap.check(PASSES)

    async def passes(args, pred):
        return (await tests(args, pred)).value == 1

    pred = await mw.Cascade([cheap, vote], accept=passes)(task="Fix it.")

    assert (mw.details(pred).stage, "+5" in pred.patch) == (1, True)


def test_a_dry_run_starts_no_agent(folder, tmp_path, may_block):
    job = f"import manyways as mw; coder = mw.Workspace(['touch', '{{task}}'], '{folder}')"
    write(tmp_path, {"job.py": job, "rows.csv": f"task\n{tmp_path / 'ran'}\n"})
    code, said = command(tmp_path, "batch", "job.py:coder", "rows.csv", "--dry-run")
    assert (code, "cannot be told" in said) == (0, True)
    assert not (tmp_path / "ran").exists()


def race(folder, *arguments):
    return command(folder, "race", "--check", "sh tests/run.sh", *arguments)


def logged(name):
    return next(Path(os.environ["MANYWAYS_CACHE_DIR"]).glob(f"races/*/{name}")).read_text()


def start_race(folder, *arguments):
    command = [sys.executable, "-m", "manyways", "race", "--check", "sh tests/run.sh", *arguments]
    return subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True)


def test_race_keeps_the_first_patch_that_passes(folder, tmp_path):
    sh(tmp_path, "git init -q")
    write(folder, {"best.patch": "diff --git a/earlier b/earlier"})
    wait = f"until [ -e {tmp_path}/started ]; do sleep 0.01; done"
    good = f"sh -c '{wait}; ls; echo $0 > answer' {{task}}"
    slow = agent(f"echo 6 > answer; touch {tmp_path}/started; sleep 60", "{task}")
    options = "--task", "5", "-n", "2", "-o", "best.patch", "--agent", good

    code, said = race(folder, *options, "--", *slow)

    assert code == 0, said
    assert "attempt 0 (sh) stopped" in said
    assert "Attempt 1 passed" in said
    assert logged("attempt-1.log").split() == ["answer", "long", "tests"]
    assert "+6" in logged("attempt-0.patch")
    assert logged("baseline.log") == "4\n"
    assert (folder / "answer").read_text() == "4\n"
    sh(folder, said.rpartition("run: ")[2])
    assert (folder / "answer").read_text() == "5\n"


@pytest.mark.parametrize(
    ("arguments", "code", "words", "answer"),
    [
        (["-n", "1", "--apply", "--", *agent(FIX)], 0, "were made in this folder", "5\n"),
        (["-n", "2", "--apply", "--", *agent("echo 6 > answer")], 1, "No patch passed", "4\n"),
        (["-o", "answer", "true"], 2, "would overwrite", "4\n"),
        (["--check", "make && make test", "true"], 2, "not go through a shell", "4\n"),
        (["--check", "make; make test", "true"], 2, "which 'make;' needs", "4\n"),
        (["--check", "sh tests/*.sh", "true"], 2, "which 'tests/*.sh' needs", "4\n"),
        (["--check", "sh -c 'true; no-such'", "true"], 2, "ran no test", "4\n"),
        (["--check", "true", "no-such-agent"], 2, "Cannot run 'no-such-agent'", "4\n"),
        (["--task", "Fix it.", "true"], 2, "would not get --task", "4\n"),
        (["echo", "{task}"], 2, "give --task", "4\n"),
        (["-n", "1", "-o", "-", "--", *agent(FIX)], 0, "-4\n+5\n", "4\n"),
    ],
)
def test_race_exits_with_0_only_if_a_patch_passed(arguments, code, words, answer, repo):
    found, said = race(repo, *arguments)
    assert (found, words in said, (repo / "answer").read_text()) == (code, True, answer), said


def test_a_failed_race_says_why_and_that_the_patch_is_old(folder):
    write(
        folder, {"best.patch": "", "tests/run.sh": "echo '= 2 failed in 0.1s ='; echo bye; false"}
    )
    code, said = race(folder, "-n", "1", "-o", "best.patch", "--", *agent(FIX))
    assert code == 1
    assert "failed. 2 failed in 0.1s. The check failed" in said
    assert "best.patch is not from this race" in said


def test_a_race_keeps_to_one_snapshot_and_keeps_a_patch_that_conflicts(folder, tmp_path):
    (tmp_path / "original").symlink_to(folder)
    work = (
        f"echo 7 > {tmp_path}/original/answer; echo $(($(cat answer) + MANYWAYS_ATTEMPT)) > answer"
    )

    code, said = race(folder, "-n", "2", "--concurrency", "1", "--apply", "--", *agent(work))

    assert (code, (folder / "answer").read_text()) == (3, "7\n"), said
    assert "Nothing was changed" in said
    assert "-4\n+5\n" in Path(said.rpartition("kept in ")[2].strip()).read_text()


def test_the_work_of_an_agent_that_runs_out_of_time_is_checked(folder):
    code, said = race(folder, "-n", "1", "--timeout", "1", "--", *agent(f"{FIX}; sleep 60"))
    assert (code, "It ran out of time." in said) == (0, True), said


def test_a_race_goes_on_when_its_messages_are_not_read(folder):
    with start_race(folder, "-n", "1", "-o", "best.patch", "--", *agent(FIX)) as process:
        process.stderr.close()
    assert (process.returncode, "+5" in (folder / "best.patch").read_text()) == (0, True)


@on_linux
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_an_interrupted_race_leaves_nothing(how, site, repo, tmp_path):
    before = contents(repo)
    installed = contents(site)
    work = f"{FIX}; sh $1/install {site} true{STUBBORN}"
    process = start_race(repo, "-n", "1", "--", *agent(work, tmp_path))
    wait_until((tmp_path / "agent").exists)

    process.send_signal(how)

    process.communicate()
    if how == signal.SIGKILL:
        wait_until(lambda: not copies())
    else:
        assert "+5" in logged("attempt-0.patch")
    assert process.returncode == (130 if how == signal.SIGINT else -how)
    assert contents(site) == installed
    assert not is_running(tmp_path / "agent")
    assert not is_running(tmp_path / "daemon")
    assert (contents(repo), copies_left()) == (before, [])


def test_the_next_run_clears_up_after_a_kill_and_leaves_living_runs_alone(folder):
    def nested():
        mw.Workspace(["true"], folder).sync()
        return mw.Prediction(left=[path.parent for path in copies_left()], own=mw.Workspace.path())

    dies = "import os, manyways as mw; mw.Workspace(lambda: os.kill(os.getpid(), 9)).sync()"
    subprocess.run([sys.executable, "-c", dies], cwd=folder, check=False)
    assert len(copies_left()) == 1

    pred = mw.Workspace(nested, folder).sync()

    assert pred.left == [pred.own.parent.parent]


@pytest.mark.filterwarnings("error")
def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parent.parent / "examples/race.py"), run_name="__main__")
    said = capsys.readouterr().out
    assert "Attempt 2: Stopped.\nAttempt 3: Passed." in said
    assert "+    return a + b" in said
