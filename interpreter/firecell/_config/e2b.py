"""`[e2b]`: what E2B's clients get."""

from msgspec import field

from firecell._config.section import Section


class E2bSection(Section, kw_only=True, frozen=True):
    """`templates` maps the names that clients ask for to images. `public_ports` lets ports be open with no token."""

    templates: dict[str, str] = field(default_factory=dict)
    public_ports: bool = False
