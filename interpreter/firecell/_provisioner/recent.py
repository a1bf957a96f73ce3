"""A set that forgets its oldest members."""

from collections import OrderedDict
from collections.abc import Hashable


class Recent:
    def __init__(self, size: int) -> None:
        self._size = size
        self._members: OrderedDict[Hashable, None] = OrderedDict()

    def add(self, member: Hashable) -> bool:
        """Whether it is new."""
        if member in self._members:
            return False
        self._members[member] = None
        if len(self._members) > self._size:
            self._members.popitem(last=False)
        return True
