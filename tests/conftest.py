import gc
import logging
import os
import uuid

import httpx
import pytest
from blockbuster import blockbuster_ctx
from hypothesis import HealthCheck, settings

import manyways as mw

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

# Everything of ours that may block an event loop.
MAY_BLOCK = {
    # Set-up, which programs do before they serve, and tests do anywhere.
    "manyways/_models/lm.py": ["__init__", "from_openai", "openai_client"],
    "manyways/_engine/critic.py": ["__init__"],
    "manyways/_agent/react.py": ["_location"],
    "manyways/_workspace/workspace.py": ["__init__"],
    "manyways/_observe/instrument.py": ["instrument"],
    "manyways/testing/_simulator.py": ["__enter__", "__exit__"],
    "manyways/testing/_local.py": ["local_model"],
    "manyways/_runtime/bridge.py": ["block"],
    "manyways/_models/prices.py": ["start_loading"],
    # Plain methods whose whole job is a file that the caller names.
    "manyways/_observe/waterfall.py": ["save"],
    "manyways/_experiments/report.py": ["save"],
    "manyways/_label/labels.py": ["export"],
    "manyways/_experiments/pool.py": ["load", "export"],
    # Buffered reads and writes of one row; see docs/datasets.md.
    "manyways/_datasets/journal.py": ["get", "append", "__exit__"],
    "manyways/_datasets/readers/__init__.py": ["read_rows", "with_errors"],
    # On trio, an async DSPy program has a thread and a loop to itself.
    "manyways/_dspy/program.py": ["_call_it"],
    # The commands own their loop.
    "manyways/_cli/console.py": ["say"],
    "manyways/_cli/batch.py": ["_unsaved"],
    "manyways/_cli/race_job.py": ["_show"],
    # A finaliser.
    "manyways/_workspace/scratch.py": ["_release"],
    # One unlink, when the last call that used a batch job ends.
    "manyways/_models/batch_api/files.py": ["delete"],
    # Other people's log handlers and lazy imports.
    "pydantic/plugin/_loader.py": ["get_plugins"],
    "openai/_base_client.py": ["get_platform"],
    "logging/__init__.py": ["handle"],
    "<frozen importlib._bootstrap>": ["_find_and_load"],
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if marks & {"downloads", "ray", "redis", "release"}:
            item.add_marker(pytest.mark.slow)
        # One worker takes all the tests that share a cluster, or the local model.
        for group in marks & {"ray", "downloads"}:
            item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    gc.freeze()  # The collector need not walk the big packages that were just imported.


@pytest.fixture
def anyio_backend():
    """Where the loop matters, a module imports one of the fixtures in helpers.py instead."""
    return "asyncio"


@pytest.fixture(autouse=True, scope="session")
def no_blocking_calls():
    with blockbuster_ctx(mw) as detector:
        for function in detector.functions.values():
            for file, callers in MAY_BLOCK.items():
                function.can_block_in(file, callers)
        yield detector


@pytest.fixture
def may_block(no_blocking_calls):
    no_blocking_calls.deactivate()
    yield
    no_blocking_calls.activate()


@pytest.fixture(autouse=True)
def clean_settings(monkeypatch, tmp_path_factory):
    cache = tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex
    monkeypatch.setenv("MANYWAYS_CACHE_DIR", str(cache))
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)  # Some tests run a pytest of their own.
    for name in list(os.environ):
        if name.endswith("_API_KEY") or name.startswith(("OPENAI_", "AZURE_OPENAI_", "ANTHROPIC_")):
            monkeypatch.delenv(name)
    yield
    mw.configure(lm=None, retriever=None)
    mw.instrument()
    logging.getLogger("manyways.events").setLevel(logging.NOTSET)


@pytest.fixture(params=["direct", "stock"])
def connection_kind(request, monkeypatch):
    """Requests go through httpx's stock transport if it is patched, as they do behind a proxy."""
    if request.param == "stock":
        send = httpx.AsyncHTTPTransport.handle_async_request
        monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", lambda *a: send(*a))


@pytest.fixture(scope="session")
def real_lm():
    from manyways.testing import local_model

    with local_model(max_tokens=200) as lm:
        yield lm
