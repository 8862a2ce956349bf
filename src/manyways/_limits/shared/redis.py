"""A store on Redis or Valkey: one key for each quota, and one script that updates it."""

import json
from importlib import resources

from ..._runtime.redis import Redis, Url
from .. import quota
from ..quota import Load
from . import ledger
from .store import Answer, Report
from .worker import PATIENCE_SECONDS

# The number changes with the layout of the state, so that two releases never misread each other.
_KEY = "manyways:quota:1:{}"
# The script takes its constants from the Python that it mirrors.
SCRIPT = "".join(
    f"local {name} = {value}\n"
    for name, value in (vars(quota) | vars(ledger)).items()
    if name.endswith("_SECONDS")
) + resources.files(__package__).joinpath("ledger.lua").read_text("utf-8")


class RedisStore:
    def __init__(self, url: Url) -> None:
        expected = "shared must be a URL such as 'redis://:PASSWORD@HOST:6379/0?quota=NAME'"
        self._redis = Redis(url, PATIENCE_SECONDS, expected, {"quota": "default"})
        self._key = _KEY.format(self._redis.own["quota"])
        self._run = self._redis.script(SCRIPT)

    def exchange(self, report: Report) -> Answer:
        return read_answer(self._run(self._key, [json.dumps(vars(report))]))

    def close(self) -> None:
        self._redis.close()

    def __str__(self) -> str:
        return str(self._redis)


def read_answer(text: bytes) -> Answer:
    fields = json.loads(text)
    return Answer([(wait, Load(*totals)) for wait, totals in fields.pop("grants")], **fields)
