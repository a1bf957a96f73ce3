"""The descriptors that stand for events: epoll, eventfd, timerfd and inotify."""

import contextlib
import fcntl
import os
import re
import select
import struct

from firecell_guest._system import linux
from firecell_guest._undo.descriptors.table import Description, Kept, Lost, Remade, queued_bytes, read_text

_REGISTRATION = re.compile(r"^tfd: +(\d+) events: +(\w+) data: +(\w+) .* ino:(\w+)", re.MULTILINE)
_WATCH = re.compile(r"^inotify wd:(\w+) .*", re.MULTILINE)
_TFD_IOC_SET_TICKS = 0x40085400


class Epoll(Remade):
    """An epoll instance, as behind a selector or an event loop."""

    def __init__(self, descriptions: list[Description]) -> None:
        super().__init__(descriptions)
        (self._epoll,) = descriptions
        self._registrations = []
        for number, events, data, inode in _REGISTRATION.findall(self._epoll.info):
            # A registration outlives its number while a duplicate is open.
            with contextlib.suppress(OSError):
                if os.fstat(int(number)).st_ino == int(inode, 16):
                    self._registrations.append((int(number), int(events, 16), int(data, 16)))

    def restore(self) -> None:
        with select.epoll() as new:
            self._epoll.fill(os.dup(new.fileno()))

    def register(self) -> None:
        """Watch the descriptors again, once they are all back."""
        for registration in self._registrations:
            # It fails only for one that is lost, and named as such.
            with contextlib.suppress(OSError):
                linux.epoll_add(self._epoll.number, *registration)


class Counter(Remade):
    """An eventfd."""

    def restore(self) -> None:
        (one,) = self.descriptions
        new = linux.eventfd(int(one.fact("eventfd-semaphore", "0")))
        os.write(new, struct.pack("Q", int(one.fact("eventfd-count"), 16)))
        one.fill(new)


class Timer(Remade):
    """A timerfd, which comes back with the time that it had left."""

    def restore(self) -> None:
        (one,) = self.descriptions
        interval, value = ([*map(int, re.findall(r"\d+", one.fact(name)))] for name in ("it_interval", "it_value"))
        new, ticks = linux.timerfd_create(int(one.fact("clockid"))), int(one.fact("ticks"))
        linux.timerfd_settime(new, interval, interval if ticks else value)
        one.fill(new)
        if ticks and one.numbers:
            fcntl.ioctl(one.number, _TFD_IOC_SET_TICKS, struct.pack("Q", ticks))


class Watcher(Kept):
    """An inotify instance. It stays shared, since Linux does not tell the paths that it watches."""

    name = "a watch on files"

    def __init__(self, descriptions: list[Description]) -> None:
        super().__init__(descriptions)
        self._had_events = bool(queued_bytes(descriptions[0].number))

    def restore(self) -> None:
        super().restore()
        (one,) = self.descriptions
        if not one.numbers:
            return
        before, now = _watches(one.info), _watches(read_text(f"/proc/self/fdinfo/{one.number}"))
        for watch in now.keys() - before.keys():
            linux.inotify_rm_watch(one.number, watch)
        # These tell of changes that were undone, and of their undoing.
        if unread := queued_bytes(one.number):
            os.read(one.number, unread)
        if not before.items() <= now.items():
            raise Lost("it was changed since, or its file was deleted")
        if self._had_events:
            raise Lost("its unread events are gone")


def _watches(info: str) -> dict[int, str]:
    return {int(match[1], 16): match[0] for match in _WATCH.finditer(info)}
