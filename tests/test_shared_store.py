"""The Redis store itself: its URL, its password and its script."""

import dataclasses
import json
import logging
import pickle
import sys
import traceback
from random import Random

import anyio
import pytest
import redis
from helpers import qa
from redis_server import MISSING, PROGRAM, RedisServer

import manyways as mw
from manyways._limits.headers import Reading
from manyways._limits.quota import Load
from manyways._limits.shared.ledger import Ledger
from manyways._limits.shared.redis import SCRIPT, read_answer
from manyways._limits.shared.store import HeaderReport, Report, Terms
from manyways.testing import FakeLM

pytestmark = [pytest.mark.redis, pytest.mark.skipif(not PROGRAM, reason=MISSING)]
PASSWORD = "hunter2-s3cret"


@pytest.fixture(scope="module")
def server():
    with RedisServer() as server:
        yield server


@pytest.mark.parametrize("form", ["//:{}@{}", "//default:{}@{}/1", "//{1}?password={0}&quota=a"])
@pytest.mark.parametrize("real", [PASSWORD, "another"])
def test_the_password_is_used_and_never_shown(form, real, caplog):
    caplog.set_level(logging.DEBUG)
    with RedisServer(password=real) as server:
        limits = mw.Limits(shared="redis:" + form.format(PASSWORD, f"127.0.0.1:{server.port}"))
        ask = qa(lm=FakeLM({"answer": "x"}, limits=limits))
        anyio.run(ask, "q")
        assert ("invalid username-password" in caplog.text) == (real != PASSWORD)
    anyio.run(ask, "q")
    assert caplog.text.count("out of reach") == 1
    copies = limits, pickle.loads(pickle.dumps(limits)), dataclasses.replace(limits, concurrency=2)
    assert all(each.shared == limits.shared for each in copies)
    assert PASSWORD not in f"{caplog.text} {copies} {vars(limits)} {limits} {ask!r}"


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://:{}@127.0.0.1", "does not begin with"),
        ("{}@127.0.0.1:6379", "does not begin with"),
        ("redis://:{}", "port"),
        ("redis://:[{}]@127.0.0.1", "port"),
        ("redis://127.0.0.1:1/{}@127.0.0.1", "%2F"),
        ("redis://127.0.0.1:1?{}@127.0.0.1", "%3F"),
        ("redis://127.0.0.1:1#{}@127.0.0.1", "%23"),
        ("redis://127.0.0.1:1/0?password=a@{}", "%40"),
        ("redis://:{}@127.0.0.1/openai", "number of a database"),
        ("redis://:{}@127.0.0.1?qouta=a", "neither ours nor"),
        ("redis://127.0.0.1?socket_timeout={}", "value of an option"),
        ("", "does not begin with"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, words):
    with pytest.raises(mw.ConfigurationError, match=words) as caught:
        mw.Limits(shared=url.format(PASSWORD))
    assert caught.value.__context__ is None
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_what_is_not_a_url_and_a_missing_extra(monkeypatch):
    with pytest.raises(mw.ConfigurationError, match="not a bool"):
        mw.Limits(shared=True)
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(mw.ConfigurationError, match=r"\[redis\]"):
        mw.Limits(shared="redis://127.0.0.1")


def random_report(random):
    def load():
        return Load(1, random.uniform(0, 900), random.uniform(0, 300))

    def header_report():
        readings = {
            meter: Reading(limit, random.uniform(0, limit / 20), limit / 60, random.random() < 0.8)
            for meter, limit in (("requests", 500), ("tokens", 3e5), ("output-tokens", 9e4))
            if random.random() < 0.3
        }
        totals = random.choice([None, Load(random.randrange(90), 4000, 900)])
        pause = random.choice([None, None, random.uniform(0, 0.5)])
        return HeaderReport(random.random(), load(), totals, readings, pause)

    terms = [Terms(16, {"requests": 600}, True)] * 20
    terms += [Terms(9, {"requests": 900, "tokens": 2e5}, True), Terms(40, {}, False)]
    in_flight = random.randrange(7)
    return Report(
        worker=random.choice("abcd"),
        terms=random.choice(terms),
        lease=random.choice([0, 5, 5, 5]),
        in_flight=in_flight,
        needed_in_flight=random.randint(0, in_flight),
        settled=Load(-random.randrange(2), random.uniform(-200, 200), random.uniform(-200, 0)),
        answered=random.randrange(4),
        accepted=random.randrange(9),
        header_reports=[header_report()] if random.random() < 0.1 else [],
        wants=[(load(), True) for _ in range(random.choice([0, 0, 1, 8]))]
        + [(load(), False) for _ in range(random.randrange(4))],
    )


def numbers_in(value):
    return (
        [n for item in value for n in numbers_in(item)]
        if isinstance(value, list | tuple)
        else [value]
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_script_and_the_python_ledger_give_the_same_answers(seed, server):
    random, ledger, now = Random(seed), Ledger(), 1000.0
    with redis.Redis("127.0.0.1", server.port) as client:
        script = client.register_script(SCRIPT.replace("redis.call('TIME')", "{ARGV[2], 0}"))
        for _ in range(300):
            report = random_report(random)
            now += random.expovariate(1 / random.choice([0.01] * 20 + [0.3] * 20 + [30]))
            in_lua = read_answer(script([f"key {seed}"], [json.dumps(vars(report)), now]))
            in_python = ledger.exchange(report, now)
            assert numbers_in(in_lua) == pytest.approx(numbers_in(in_python), abs=1e-5)
