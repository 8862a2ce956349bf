"""A queue in which tenants take turns."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, Protocol, TypeVar


class _HasTenant(Protocol):
    tenant: Hashable


W = TypeVar("W", bound=_HasTenant)


class Turns(Generic[W]):
    """Each tenant's waiters keep their order. A tenant that is served goes to the back."""

    def __init__(self) -> None:
        self.size = 0
        self._lines: OrderedDict[Hashable, OrderedDict[W, None]] = OrderedDict()

    def __contains__(self, waiter: W) -> bool:
        return waiter in self._lines.get(waiter.tenant, ())

    def __iter__(self) -> Iterator[W]:
        for turn in itertools.zip_longest(*self._lines.values()):
            yield from filter(None, turn)

    def add(self, waiter: W) -> None:
        self._lines.setdefault(waiter.tenant, OrderedDict())[waiter] = None
        self.size += 1

    def first(self) -> W:
        return next(iter(next(iter(self._lines.values()))))

    def remove(self, waiter: W, *, served: bool = False) -> bool:
        if waiter not in self:
            return False
        del self._lines[waiter.tenant][waiter]
        self.size -= 1
        if not self._lines[waiter.tenant]:
            del self._lines[waiter.tenant]
        elif served:
            self._lines.move_to_end(waiter.tenant)
        return True

    def newest_of_longest(self, newcomer: W) -> W:
        """The waiter to refuse: the last of the tenant with the most, or in a tie the newcomer."""
        longest = max(self._lines.values(), key=len)
        own = self._lines[newcomer.tenant]
        return newcomer if len(own) == len(longest) else next(reversed(longest))
