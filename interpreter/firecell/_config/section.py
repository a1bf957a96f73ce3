"""The base class of every table of the operator's file."""

from msgspec import Struct


class Section(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """A TOML table that refuses unknown keys.

    A `Path` is resolved against the file's folder. A `ValueError` in `__post_init__` is reported with its key.
    """
