"""The folder into which `firecell run` saves, where no run destroys what an earlier one left."""

import contextlib
import filecmp
import functools
import itertools
import os
from pathlib import Path

from firecell._errors import FirecellError


class SaveFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._set_aside: list[Path] = []

    def clear_pictures(self) -> None:
        """Set the last run's pictures aside, so that none passes for this one's."""
        for picture in sorted(self.path.glob("pictures/cell-*")):
            self._put_aside(picture)

    def place(self, source: Path, name: Path, has_failed: bool) -> Path:
        """Move a file or an empty folder to `files/NAME`, and return where it is.

        What is in its way is set aside. After a failure that stays, and the new one goes to `failed/NAME`.
        """
        target = self.path / "files" / name
        if (obstacle := _obstacle(source, target, self.path / "files")) and has_failed:
            target = self.path / "failed" / name
            obstacle = _obstacle(source, target, self.path / "failed")
        if obstacle:
            self._put_aside(obstacle)
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            target.mkdir(exist_ok=True)
        else:
            source.replace(target)
        return target

    def finish(self) -> Path | None:
        """Drop what was set aside and has come again unchanged. Return the folder of the rest, if there is any."""
        for name in self._set_aside:
            if _is_same(self._earlier / name, self.path / name):
                (self._earlier / name).unlink()
                with contextlib.suppress(OSError):
                    os.removedirs((self._earlier / name).parent)
        return self._earlier if self._set_aside and self._earlier.exists() else None

    @functools.cached_property
    def _earlier(self) -> Path:
        numbers = [int(one.name) for one in self.path.glob("earlier/*") if one.name.isdecimal()]
        for number in itertools.count(1 + max(numbers, default=0)):
            with contextlib.suppress(FileExistsError):
                (folder := self.path / "earlier" / str(number)).mkdir(parents=True)
                return folder
        raise AssertionError

    def _put_aside(self, old: Path) -> None:
        name = old.relative_to(self.path)
        (self._earlier / name).parent.mkdir(parents=True, exist_ok=True)
        old.rename(self._earlier / name)
        self._set_aside.append(name)


def _obstacle(source: Path, target: Path, root: Path) -> Path | None:
    """Find what would be lost if `source` took the place of `target`."""
    if not target.parent.resolve().is_relative_to(root.resolve()):
        raise FirecellError(f"it would land outside {root}")
    if file_above := next((one for one in target.parents if one.is_relative_to(root) and one.is_file()), None):
        return file_above
    is_harmless = (source.is_dir() and target.is_dir()) or _is_same(source, target)
    return target if os.path.lexists(target) and not is_harmless else None


def _is_same(one: Path, other: Path) -> bool:
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)
