"""Plan which of the user's files `firecell run` and `firecell eval` upload, and under which names."""

from pathlib import Path

from firecell._errors import InvalidRequest
from firecell._sdk.local import contents_of, own_name


def plan_uploads(offered: list[Path], source: Path | None) -> dict[str, Path]:
    """Map paths in the sandbox to local files. Nothing inside a notebook can add to them."""
    if source and (beside := source.with_suffix(".data")).is_dir() and not beside.is_symlink():
        offered = [*offered, beside]
    uploads: dict[str, Path] = {}
    for path in offered:
        if not path.exists():
            raise InvalidRequest(f"cannot upload {path}: there is no such file or folder")
        for name, file in _files_of(path).items():
            if not uploads.setdefault(name, file).samefile(file):
                raise InvalidRequest(f"{uploads[name]} and {file} would both be uploaded as {name}")
    return uploads


def _files_of(path: Path) -> dict[str, Path]:
    if not path.is_dir():
        return {own_name(path): path}
    return {f"{own_name(path)}/{name}": file for name, file in contents_of(path).files.items()}
