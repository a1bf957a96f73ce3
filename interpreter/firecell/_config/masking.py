"""The table `[masking]`."""

from typing import Annotated

from msgspec import Meta

from firecell._config.section import Section
from firecell._oversight.masking import compile_pattern


class MaskingConfig(Section, kw_only=True, frozen=True):
    values: tuple[Annotated[str, Meta(min_length=4)], ...] = ()
    patterns: tuple[str, ...] = ()
    outputs: bool = False

    def __post_init__(self) -> None:
        for place, pattern in enumerate(self.patterns):
            try:
                compile_pattern(pattern)
            except ValueError as error:
                raise ValueError(f"`patterns[{place}]` {error}") from None
