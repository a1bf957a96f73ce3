"""The names by which a request chooses an image and data sources."""

from typing import Annotated

from msgspec import Meta

DEFAULT_IMAGE = "default"
# The lookahead is for Python, whose `$` also matches before a last newline.
IMAGE_NAME = r"^[a-z0-9][a-z0-9._-]{0,62}$(?!\n)"

ImageName = Annotated[str, Meta(pattern=IMAGE_NAME, description="An image that the operator has built.")]


# A microVM has a spare drive for each.
MAX_SOURCES = 8

SourceName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$(?!\n)", max_length=64)]
SourceNames = Annotated[
    list[SourceName], Meta(max_length=MAX_SOURCES, description="Data sources, each read-only at /data/NAME.")
]
