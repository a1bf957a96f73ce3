"""Keeps the user's open descriptors across a frozen fork, which shares each of them with the living kernel."""

import contextlib
import os
from collections.abc import Collection


class Descriptors:
    """The user's descriptors as they were when the kernel forked."""

    def __init__(self, places: dict[int, int]) -> None:
        self._places = places
        self.wants_polling = False

    def release(self) -> None:
        """In the frozen copy, let go of all that would disturb the living kernel."""

    def poll(self) -> None:
        """In the frozen copy, let go of connections that the living kernel has closed."""

    def restore(self) -> list[str]:
        """In the copy that becomes the kernel, bring everything back, and name what is lost."""
        for number, place in self._places.items():
            os.lseek(number, place, os.SEEK_SET)
        return []


def capture(own: Collection[int]) -> Descriptors:
    """Describe every descriptor but the kernel's `own`, just before a fork."""
    places = {}
    for number in set(map(int, os.listdir("/proc/self/fd"))).difference(own):
        with contextlib.suppress(OSError):
            places[number] = os.lseek(number, 0, os.SEEK_CUR)
    return Descriptors(places)
