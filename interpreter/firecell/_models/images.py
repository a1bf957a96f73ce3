"""The name by which a request chooses an image."""

from typing import Annotated

from msgspec import Meta

DEFAULT_IMAGE = "default"
# The lookahead is for Python, whose `$` also matches before a last newline.
IMAGE_NAME = r"^[a-z0-9][a-z0-9._-]{0,62}$(?!\n)"

ImageName = Annotated[str, Meta(pattern=IMAGE_NAME, description="An image that the operator has built.")]
