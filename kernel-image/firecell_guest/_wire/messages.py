"""Text with a meaning to both host and kernel, inside ordinary Jupyter messages."""

import json

# The host sets this variable where start-up files and variables would run code that no hook has seen.
NO_STARTUP_CODE = "FIRECELL_NO_STARTUP_CODE"
# A line of stderr that begins so is the kernel's own warning, as of a package that was installed too late.
WARNING_START = "firecell warning: "

_MAGIC = "%%firecell_script "


def script_cell(name: str | None, source: str) -> str:
    """Write a script as a cell, so that hooks and the audit trail see it, under a line that names its file.

    Without a name it runs in the kernel, where its variables stay, but still as it is written.
    """
    return f"{_MAGIC}{json.dumps(name)}\n{source}"


def parse_script_cell(cell: str) -> tuple[str | None, str] | None:
    """Return the file's name and its source, or None for any other cell."""
    if not cell.startswith(_MAGIC):
        return None
    line, _, source = cell.partition("\n")
    return json.loads(line.removeprefix(_MAGIC)), source
