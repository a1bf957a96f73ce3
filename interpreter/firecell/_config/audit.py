"""`[audit]`, `[masking]` and `[tracing]`: what is recorded of sandboxes, and what is masked in it."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from firecell._config.section import Section


def compile_pattern(pattern: str) -> Any:
    """Compile a masking pattern with RE2, which never backtracks. Raises ValueError with the cause."""
    import re2

    options = re2.Options()
    options.never_nl = options.never_capture = True
    options.log_errors = False
    try:
        compiled = re2.compile(f"(?m){pattern}", options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise ValueError(f"is not in RE2's syntax: {cause}") from None
    if compiled.search(""):
        raise ValueError("matches empty text")
    return compiled


class TracingConfig(Section, kw_only=True, frozen=True):
    endpoint: Annotated[str, Meta(pattern=r"^https?://\S+$")] | None = None
    service_name: str = "firecell"


class AuditConfig(Section, kw_only=True, frozen=True):
    enabled: bool = True
    path: Path | None = None
    max_age_days: Annotated[float, Meta(gt=0, le=36_500)] = 30
    max_size_mb: Annotated[int, Meta(ge=1, le=2**20)] = 512
    required: bool = False

    def __post_init__(self) -> None:
        if self.required and not self.enabled:
            raise ValueError("a trail that is `required` must be `enabled`")


class MaskingConfig(Section, kw_only=True, frozen=True):
    values: tuple[Annotated[str, Meta(min_length=4)], ...] = ()
    patterns: tuple[str, ...] = ()
    outputs: bool = False

    def __post_init__(self) -> None:
        for index, pattern in enumerate(self.patterns):
            try:
                compile_pattern(pattern)
            except ValueError as error:
                raise ValueError(f"`patterns[{index}]` {error}") from None
