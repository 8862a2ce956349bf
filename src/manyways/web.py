"""Parts for your own Starlette or FastAPI service. They need the `serve` extra."""

from ._checks import import_extra

import_extra("starlette", "serve")

from ._serve.errors import error_response  # noqa: E402
from ._serve.streaming import EventStream, cancel_on_disconnect  # noqa: E402

__all__ = ["EventStream", "cancel_on_disconnect", "error_response"]
