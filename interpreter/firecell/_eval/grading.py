"""Evidence that a grading cell ran to its end, in a kernel that the graded code has had the use of."""

import re
import secrets
import textwrap

from firecell import Sandbox
from firecell._sources.notebooks import Json

_RECEIPT_MIME = "text/x-firecell-receipt"
_CELL_MAGIC = re.compile(r"\s*%%(\w+)[ \t]*(.*)\n?")


class Receipt:
    """A last statement that shows a value which the kernel could not know before. An `ok` alone is too easily faked."""

    def __init__(self) -> None:
        self._value = secrets.token_hex(16)

    def added_to(self, code: str) -> str:
        code = code.replace("\r\n", "\n")
        if magic := _CELL_MAGIC.match(code):
            # Or the statement would be part of the magic's body, which need not be Python.
            code = f"get_ipython().run_cell_magic({magic[1]!r}, {magic[2]!r}, {code[magic.end() :]!r})"
        elif code.lstrip("\n").startswith((" ", "\t")):
            code = textwrap.dedent(code)
        return f"{code}\n\n__import__('IPython').display.publish_display_data({{{_RECEIPT_MIME!r}: {self._value!r}}})"

    def take_from(self, outputs: list[Json]) -> bool:
        """Remove every trace of it, and return whether it was shown."""
        count = len(outputs)
        outputs[:] = [output for output in outputs if output.get("data", {}).get(_RECEIPT_MIME) != self._value]
        for output in outputs:
            if "traceback" in output:
                output["traceback"] = [line for line in output["traceback"] if self._value not in line]
        return len(outputs) < count


def can_fail(box: Sandbox, timeout_s: float) -> bool:
    """Whether a false assertion still fails. It does not if assertions are being dropped, or errors hidden."""
    number = secrets.randbelow(10**6)
    code = f"assert {number} == {number + 1 + secrets.randbelow(10**6)}"
    execution = box.run(Receipt().added_to(code), timeout=timeout_s)
    # Any error will do: after `%pdb on`, the one reported is the debugger's.
    return not execution.state_lost and execution.status == "error"
