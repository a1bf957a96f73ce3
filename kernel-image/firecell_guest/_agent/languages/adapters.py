"""Adapters for the languages' kernels: the code that the agent runs in each, and how each reports a failure."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from firecell_guest._agent.languages.r_tables import table_from_r
from firecell_guest._wire import TABLE_MIME

_Json = dict[str, Any]

_FAILURES = ("error", "execute_reply")
_INTERRUPTED: _Json = {"ename": "KeyboardInterrupt", "evalue": "", "traceback": []}


class InterruptGrace(NamedTuple):
    """How long a cell may go on after an interrupt, before its kernel is ended for this cause."""

    seconds: float
    cause: str


class InterpreterExit(NamedTuple):
    """The end of the interpreter behind a kernel. `text` is what it wrote first."""

    text: str
    cause: str


class LanguageAdapter(ABC):
    """What it takes to make one language's kernel behave as the Python one does."""

    has_ipc = True
    environment: ClassVar[dict[str, str]] = {}
    interrupt_grace: InterruptGrace | None = None

    @abstractmethod
    def setup(self) -> str:
        """Return the code to run in a new kernel."""

    @abstractmethod
    def set_variables(self, variables: Mapping[str, str]) -> str:
        """Return code that sets environment variables."""

    @abstractmethod
    def set_temporarily(self, variables: Mapping[str, str]) -> tuple[str, str]:
        """Return code that sets environment variables, and code that brings back what was there before."""

    @abstractmethod
    def describe_error(self, content: _Json) -> _Json:
        """Return an error's `ename`, `evalue` and `traceback`, where the kernel's own tell too little."""

    def wrap(self, code: str) -> str:
        return code

    def find_exit(self, text: str) -> InterpreterExit | None:
        return None

    def translate(self, kind: str, content: _Json, was_interrupted: bool) -> _Json:
        """Return a message's content as the host expects it."""
        if kind == "execute_input":
            return {"execution_count": content["execution_count"]}
        content = {name: value for name, value in content.items() if value is not None}
        if kind not in _FAILURES or content.get("status") == "ok":
            return content
        is_stopped = was_interrupted and self._was_stopped(content)
        return content | {"status": "error"} | (_INTERRUPTED if is_stopped else self.describe_error(content))

    def _was_stopped(self, content: _Json) -> bool:
        return content.get("status") in ("abort", "aborted")


class Bash(LanguageAdapter):
    """The adapter for bash_kernel, which types a cell into an interactive shell on a terminal."""

    environment: ClassVar = {"TERM": "dumb"}
    # The kernel starts a new shell without failing the cell, and says so only in the output.
    _RESTART = re.compile(r"(?:\x1e(\d{1,3}))?Restarting Bash\n?\Z")

    def setup(self) -> str:
        """Return code that keeps the prompt by which the kernel knows a cell's end. A .bashrc would replace it."""
        reset = "PS1=${PS1@Q} PS2=${PS2@Q}; builtin unset -v PS0 'PROMPT_COMMAND[0]'"
        keep_prompt = f'PROMPT_COMMAND=([99]="{{ {reset}; }} 2>/dev/null")'
        return rf"""set +o history +H; unset HISTFILE PS0; unalias -a; trap 'printf "\036%d" $?' EXIT; {keep_prompt}"""

    def wrap(self, code: str) -> str:
        """Quote a cell as one line.

        As typed lines, a tab would complete, an open quote would hang, and `cat` would wait for ever.

        The shell restores what is redirected here, so the kernel still hears it after a cell's `exec >log 2>&1`.
        """
        return f"builtin eval -- {_bash_text(code)} </dev/null 199>&1 >&199 2>&199 199>&-"

    def set_variables(self, variables: Mapping[str, str]) -> str:
        return "builtin export " + " ".join(_bash_text(f"{name}={value}") for name, value in variables.items())

    def set_temporarily(self, variables: Mapping[str, str]) -> tuple[str, str]:
        names = " ".join(map(_bash_text, variables))
        # Each ends in success, which matters after `set -e`.
        keep = f"_firecell_before=$(builtin declare -p -- {names} 2>/dev/null || :)"
        bring_back = f'builtin unset -v -- {names} || :; builtin eval "$_firecell_before" || :'
        return f"{keep}; {self.set_variables(variables)} || :", f"{bring_back}; builtin unset -v _firecell_before"

    def describe_error(self, content: _Json) -> _Json:
        return {"ename": "ExitStatus", "evalue": f"The last command exited with code {content.get('evalue')}."}

    def find_exit(self, text: str) -> InterpreterExit | None:
        if not (found := self._RESTART.search(text, max(0, len(text) - 32))):
            return None
        cause = f"The shell exited with code {found[1]}." if found[1] else "The shell ended."
        return InterpreterExit(text[: found.start()], cause)


class R(LanguageAdapter):
    """The adapter for IRkernel."""

    _NO_CALL = re.compile(r"^Error( in eval\(expr, envir(, enclos)?\))?: ")

    def setup(self) -> str:
        return Path(__file__).with_name("setup.R").read_text()

    def set_variables(self, variables: Mapping[str, str]) -> str:
        return f".firecell$set_variables({_r_vector(variables)})"

    def set_temporarily(self, variables: Mapping[str, str]) -> tuple[str, str]:
        return f".firecell$lend_variables({_r_vector(variables)})", ".firecell$take_back_variables()"

    def describe_error(self, content: _Json) -> _Json:
        return {"ename": "Error", "evalue": self._NO_CALL.sub("", content.get("evalue", "")).strip()}

    def translate(self, kind: str, content: _Json, was_interrupted: bool) -> _Json:
        if TABLE_MIME in (bundle := content.get("data") or {}):
            bundle[TABLE_MIME] = table_from_r(json.loads(bundle[TABLE_MIME]))
        return super().translate(kind, content, was_interrupted)


class JavaScript(LanguageAdapter):
    """The adapter for Deno's kernel, which runs TypeScript too."""

    has_ipc = False
    environment: ClassVar = {"NO_COLOR": "1", "DENO_NO_UPDATE_CHECK": "1", "DENO_UNSTABLE_BARE_NODE_BUILTINS": "1"}
    interrupt_grace = InterruptGrace(1.5, "Deno cannot interrupt a cell that is waiting, so its kernel was ended.")
    _CELL_FILE = "file:///repl.tsx:"
    _BEFORE = "globalThis[Symbol.for('firecell.before')]"

    def setup(self) -> str:
        return Path(__file__).with_name("setup.js").read_text()

    def set_variables(self, variables: Mapping[str, str]) -> str:
        return f"for (const [name, value] of {json.dumps(list(variables.items()))}) Deno.env.set(name, value)"

    def set_temporarily(self, variables: Mapping[str, str]) -> tuple[str, str]:
        keep = f"{self._BEFORE} = {json.dumps(list(variables))}.map(name => [name, Deno.env.get(name)])"
        bring_back = "value === undefined ? Deno.env.delete(name) : Deno.env.set(name, value)"
        return f"{keep}; {self.set_variables(variables)}", f"for (const [name, value] of {self._BEFORE}) {bring_back}"

    def describe_error(self, content: _Json) -> _Json:
        is_unparsed = not content.get("traceback") and self._CELL_FILE in content.get("ename", "")
        return {"ename": "SyntaxError", "evalue": content["ename"].replace(self._CELL_FILE, "")} if is_unparsed else {}

    def _was_stopped(self, content: _Json) -> bool:
        """Tell an interrupt from an error that the cell threw, which has a stack."""
        return not content.get("traceback")


ADAPTERS: dict[str, type[LanguageAdapter]] = {"bash": Bash, "r": R, "javascript": JavaScript, "typescript": JavaScript}

_UNPLAIN_BYTE = re.compile(rb"[^ -~]|['\\!]")


def _bash_text(text: str) -> str:
    """Quote text as one word of printable ASCII. NUL bytes are dropped, as a shell does in a script."""
    escaped = _UNPLAIN_BYTE.sub(lambda found: b"\\x%02x" % found[0][0], text.replace("\0", "").encode(errors="replace"))
    return f"$'{escaped.decode()}'"


def _r_vector(variables: Mapping[str, str]) -> str:
    """Write a named vector by way of JSON in hexadecimal, since R's literals have limits of length and of escapes."""
    return f'.firecell$decode("{json.dumps(dict(variables), ensure_ascii=False).encode().hex()}")'
