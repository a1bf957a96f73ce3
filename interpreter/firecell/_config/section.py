"""What every table of the operator's file has in common."""

from msgspec import Struct


class Section(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """A `Path` is resolved against the file's folder. A `ValueError` in `__post_init__` is reported with its key."""
