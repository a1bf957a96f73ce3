"""Kernelspecs: one for each image, which starts a sandbox, and one that attaches to each sandbox of the /v1 API.

Stock JupyterLab lists only the kernels that it started. Choosing a kernelspec is its only way to reach another.
"""

from typing import Any

from firecell._models.names import DEFAULT_IMAGE
from firecell._sandbox.sandbox import LiveSandbox

# The name that nearly every notebook asks for.
DEFAULT = "python3"
# More would bury JupyterLab's launcher. The others can still be asked for by name.
MAX_LISTED_SANDBOXES = 20
LOGO_FILE = "logo-svg.svg"
LOGO = (
    b'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 64 64">'
    b'<rect x="5" y="5" width="54" height="54" rx="11" fill="none" stroke="#64748b" stroke-width="5"/>'
    b'<path fill="#f4511e" d="M33 13c1 9 12 14 12 25a13 13 0 0 1-26 0c0-5 2-8 5-11 1 3 2 4 4 5-1-7 1-14 5-19z"/>'
    b"</svg>"
)

_MAX_LABEL_CHARS = 40


def default_spec() -> dict[str, Any]:
    return _spec(DEFAULT, "Python 3 (firecell)")


def name_for(image: str) -> str:
    return DEFAULT if image == DEFAULT_IMAGE else f"{DEFAULT}-{image}"


def image_spec(image: str) -> dict[str, Any]:
    return _spec(name_for(image), f"Python 3 (firecell, {image})")


def attaching_spec(sandbox: LiveSandbox) -> dict[str, Any]:
    name = "".join(filter(str.isprintable, sandbox.info().metadata.get("name", "")))[:_MAX_LABEL_CHARS]
    return _spec(sandbox.id, f"Attach to {name} ({sandbox.id[:8]})" if name else f"Attach to {sandbox.id[:8]}")


def _spec(name: str, display_name: str) -> dict[str, Any]:
    return {
        "name": name,
        "spec": {"argv": [], "display_name": display_name, "language": "python", "metadata": {"debugger": False}},
        "resources": {"logo-svg": f"/kernelspecs/{DEFAULT}/{LOGO_FILE}"},
    }
