"""Evidence that a grading cell ran to its end and checked something, in a kernel that the graded code may have used."""

import contextlib
import re
import secrets
import textwrap

import msgspec
from msgspec import Struct

from firecell._errors import SandboxFailed
from firecell._eval.compare.text import lines_of
from firecell._eval.sandboxed import loader_expression
from firecell._eval.sandboxed.instrumentation import HOOK
from firecell._sdk.sandbox import Sandbox
from firecell._sources.notebooks import Json

_TOKEN_MIME = "text/x-firecell-receipt"
_GRADER = f"__import__('sys').{HOOK}"
_CELL_MAGIC = re.compile(r"\s*%%(\w+)[ \t]*(.*)\n?")
# The last lines of pytest, unittest and doctest, for a command whose exit code was lost in a pipe.
_PYTEST_SUMMARY = re.compile(r"^[= ]{0,99}(no tests ran|\d+ \w+(?:, \d+ \w+){0,9}) in [\d.]+s\b", re.MULTILINE)
_UNITTEST_SUMMARY = re.compile(r"^Ran (\d{1,9}) tests? in [\d.]+s\n\n(.*)", re.MULTILINE)
_DOCTEST_FAILURE = re.compile(r"^\*\*\*Test Failed\*\*\* \d+ failures?", re.MULTILINE)


class GradingReport(Struct):
    """The grader's report on a cell. `has_tests` says that the cell has tests to run, or a failure to settle."""

    token: str
    failures: list[str]
    skipped: list[str]
    has_checked: bool
    has_run_tests: bool
    needs_summary: bool
    has_tests: bool

    def take_summaries(self, text: str) -> None:
        """Read the test runners' summaries. A runner that succeeded is a check, unless its summary says otherwise."""
        runs = [
            (bool(re.search(r"\d (failed|error)", one)), "passed" in one, one) for one in _PYTEST_SUMMARY.findall(text)
        ]
        runs += [
            (one.startswith("FAILED"), int(count) > 0 and f"skipped={count})" not in one, one)
            for count, one in _UNITTEST_SUMMARY.findall(text)
        ]
        runs += [(True, False, one) for one in _DOCTEST_FAILURE.findall(text)]
        self.failures += [f"tests failed: {summary}" for has_failed, _, summary in runs if has_failed]
        if self.needs_summary and not runs:
            self.failures.append("the tests printed no summary, and the rest of their command hides the exit code")
        self.has_checked |= not runs or any(has_passed for _, has_passed, _ in runs)

    def problem(self) -> str | None:
        more = f" (and {len(self.failures) - 1:,} more)" if len(self.failures) > 1 else ""
        return f"{self.failures[0]}{more}" if self.failures else None


class CompletionToken:
    """A secret that a cell's last statement shows, to prove that it ran. An `ok` alone is too easily faked."""

    def __init__(self) -> None:
        self._value = secrets.token_hex(16)

    def added_to(self, code: str) -> str:
        code = code.replace("\r\n", "\n")
        if magic := _CELL_MAGIC.match(code):
            # Or the statement would be part of the magic's body, which need not be Python.
            code = f"get_ipython().run_cell_magic({magic[1]!r}, {magic[2]!r}, {code[magic.end() :]!r})"
        elif code.lstrip("\n").startswith((" ", "\t")):
            code = textwrap.dedent(code)
        return f"{code}\n\n{_GRADER}['finish']({self._value!r})"

    def code_for_tests(self) -> str:
        """Return code that runs the tests that this token's cell defined."""
        return f"{_GRADER}['run_tests']({self._value!r})"

    def take_from(self, outputs: list[Json]) -> GradingReport | None:
        """Remove every trace of the token from the outputs, and return the report that came with it."""
        report = None
        for output in list(outputs):
            if "traceback" in output:
                output["traceback"] = [line for line in output["traceback"] if self._value not in line]
            elif self._value in (text := output.get("data", {}).get(_TOKEN_MIME, "")):
                outputs.remove(output)
                with contextlib.suppress(ValueError):
                    report = msgspec.json.decode(text, type=GradingReport)
        if report and report.has_run_tests:
            report.take_summaries("\n".join(lines_of("\n".join(output.get("text", "") for output in outputs))))
        return report


def start_grader(box: Sandbox, script: str | None, timeout_s: float) -> bool:
    """Install the grader. Return False if a false assertion passes, as when assertions or errors are hidden."""
    modules = ("syntax", "instrumentation", "runner", "detection", "shell", "tracer", "subprocesses")
    arguments = f"get_ipython(), {_TOKEN_MIME!r}, {script!a}, {loader_expression(*modules)!r}"
    grader = f"{loader_expression(*modules, 'grader')}.Grader({arguments})"
    started = box.run(f"{grader}.install()", timeout=timeout_s)
    if started.denied and started.error:
        raise SandboxFailed(f"the grader could not be started: {started.error.message}")
    number = secrets.randbelow(10**6)
    code = f"assert {number} == {number + 1 + secrets.randbelow(10**6)}"
    probe = box.run(CompletionToken().added_to(code), timeout=timeout_s)
    # Any error will do: after `%pdb on`, the one reported is the debugger's.
    return (started.status, probe.status) == ("ok", "error") and not (started.state_lost or probe.state_lost)


def link_files(box: Sandbox, paths: list[str], timeout_s: float) -> str | None:
    """Put the grading's files in the working directory as well as the home. Return what prevented that."""
    names = sorted({path.partition("/")[0] for path in paths})
    error = box.run(f"{_GRADER}['link']({names!a})", timeout=timeout_s).error if names else None
    return error.message if error else None
