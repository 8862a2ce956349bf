"""A pytest plugin for CI, where the tests that need Redis or Ray must really run."""

import pytest

REQUIRED = {"redis", "ray"}
_passed, _problems = set(), []


def pytest_collectreport(report):
    if report.skipped:  # a file that is skipped whole has no markers to look at
        _problems.append(f"{report.nodeid} was skipped")


def pytest_runtest_logreport(report):
    # Reports, unlike tests, reach the main process from parallel workers.
    if marks := REQUIRED & report.keywords.keys():
        if report.skipped:
            _problems.append(f"{report.nodeid} was skipped")
        elif report.passed and report.when == "call":
            _passed.update(marks)


def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput"):
        return
    _problems.extend(f"no test marked {mark} passed" for mark in sorted(REQUIRED - _passed))
    if _problems and not session.exitstatus:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    for problem in _problems:
        terminalreporter.line(f"FAILED in CI: {problem}", red=True)
