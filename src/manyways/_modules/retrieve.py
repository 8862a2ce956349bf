"""Retrieve: passages from the configured retriever."""

from collections.abc import Iterable, Mapping

from .._checks import whole_number
from .._errors import ConfigurationError
from .._prediction import Prediction
from .._runtime.budget import within_deadline
from .._runtime.invoke import invoke
from .._runtime.scope import current, nearest_retriever
from .module import Module


class Retrieve(Module):
    """Search for passages that match a query."""

    # As a tool, it is described to the model by the docstring above, so that is in cache keys.
    _tool_name = "search"

    def __init__(self, k: int = 3) -> None:
        """Use the retriever that was given to `mw.configure` or `mw.context`.

        Args:
            k: The most passages to return.
        """
        self.k: int = whole_number("k", k)

    async def forward(self, query: str) -> Prediction:
        """Up to `k` passages from the configured retriever, in the field `passages`.

        Args:
            query: What to search for.
        """
        retriever = nearest_retriever()
        if retriever is None:
            raise ConfigurationError(
                "No retriever is configured. Call mw.configure(retriever=mw.BM25(texts))."
            )
        with within_deadline(current().accounts):
            passages = await invoke(retriever, query, self.k)
        if isinstance(passages, str | Mapping) or not isinstance(passages, Iterable):
            raise ConfigurationError(
                f"The retriever must return a list of strings, not a {type(passages).__name__}."
            )
        return Prediction(passages=list(passages)[: self.k])

    def __repr__(self) -> str:
        return f"Retrieve(k={self.k})"
