"""Tell whether a shell command's exit code depends on a program that checks something."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

_CHECKS = re.compile(
    r"(test|\[\[?|diff|cmp|[efz]?grep|rg|ctest|bats|mypy|flake8|ruff check|node --test|git diff.* --(exit-code|quiet)"
    r"|(md5|sha\d+)sum.* (-c|--check)|jq.* (-\w*e\w*|--exit-status)"
    r"|(make|npm|npm run|yarn|pnpm|go|cargo|mvn|gradlew?|dotnet)( -\S+)* (test|check))( .*)?",
    re.DOTALL,
)
_RUNS_TESTS = re.compile(r"(pytest|py\.test|python[\d.]*( -\w+)* -m ?(pytest|unittest))( .*)?", re.DOTALL)
_PREFIX = re.compile(r"\w+=.*|-.*|[\d.]+[smh]?|if|elif|then|else|while|until|do|!|\{|time|timeout|env|exec|uv|run")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-? *['"]?(\w+)['"]?(.*)\n(?s:.*?)^\s*\1$""", re.MULTILINE)
_TOKEN = re.compile(
    r"""#.*|\[\[ .*? \]\]|\d*[<>]&[\d-]|&>|&&|\|[|&]?|[;&()\n]|(?:\\.|'[^']*'|"(?:\\[\s\S]|[^"\\])*"|[^\s;&|()'"])+"""
)
_OPERATORS = ("&&", "||", "|", "|&", ";", "&", "\n")
_OPENS = ("if", "case", "while", "until", "{")
_MAX_NESTING = 3
_MAX_FILE_CHARS = 2**20


class ScriptChecks(NamedTuple):
    """What a script checks. `hidden` has the checks whose failure would not fail the script."""

    is_check: bool
    runs_tests: bool
    hidden: list[str]


class _ShellCommand(NamedTuple):
    words: list[str]
    # The operator after it.
    ending: str


def read_script(script: str, stops: bool = False, nesting: int = 0) -> ScriptChecks:
    """Find the checks in a shell script. `stops` is as `set -e`."""
    commands = list(_commands(script))
    checks: dict[str, bool] = {}
    runs_tests = may_exit = follows_other = has_pipefail = False
    # Whether each open block is sure to run.
    blocks: list[bool] = []
    for place, (words, ending) in enumerate(commands):
        program = _program(words)
        text = " ".join(program)
        for word in words[: len(words) - len(program) + 1]:
            if word in (*_OPENS, "for"):
                blocks.append(word == "for")
            elif word in ("fi", "esac", "done", "}"):
                del blocks[-1:]
        if program[:1] == ["set"]:
            stops = bool(re.search(r" -\w*e|-o errexit", text)) or (stops and not re.search(r" \+\w*e", text))
            has_pipefail |= "pipefail" in text
        may_exit |= bool(re.fullmatch(r"exit [^0].*", text)) and not follows_other
        inner = _read_inner(program, nesting)
        has_tests = is_runner(text) or inner.runs_tests
        runs_tests |= has_tests
        if has_tests or inner.is_check or _CHECKS.fullmatch(text) or _has_examples(program):
            fails_script = all(blocks) and _fails_script(commands, place, stops and words[0] != "!", has_pipefail)
            checks[text] = fails_script or checks.get(text, False)
        # As in `cd folder || exit 1`.
        follows_other = ending == "||" and text not in checks
    # In `test … || exit 1` and the like, the script looks at the outcome itself.
    hidden = [] if may_exit else [text for text, fails_script in checks.items() if not fails_script]
    return ScriptChecks(len(hidden) < len(checks), runs_tests, hidden)


def is_runner(command: str) -> bool:
    return bool(_RUNS_TESTS.fullmatch(command))


def _fails_script(commands: list[_ShellCommand], place: int, stops: bool, has_pipefail: bool) -> bool:
    """Return whether the script fails if that command does."""
    endings = [command.ending for command in commands[place:]]
    count = next((count for count, ending in enumerate(endings) if ending in (";", "\n", "&")), len(endings) - 1)
    if "||" in endings[:count] or endings[count] == "&" or (endings[0].startswith("|") and not has_pipefail):
        return False
    return count == len(endings) - 1 or (stops and "&&" not in endings[:count])


def _commands(script: str) -> Iterator[_ShellCommand]:
    """Split a script into commands. What stands in parentheses is left out."""
    script = _HERE_DOCUMENT.sub(r"\2", script).replace("\\\n", " ")
    words: list[str] = []
    depth = 0
    for token in [*_TOKEN.findall(script), "\n"]:
        if token in ("(", ")"):
            depth = max(0, depth + (1 if token == "(" else -1))
        elif depth or token.startswith("#"):
            continue
        elif token not in _OPERATORS:
            with contextlib.suppress(ValueError):
                words += shlex.split(token)
        elif words:
            yield _ShellCommand(words, token)
            words = []


def _program(words: list[str]) -> list[str]:
    """Return a command's program and arguments, without what comes before them."""
    start = next((place for place, word in enumerate(words) if not _PREFIX.fullmatch(word)), len(words))
    return [
        word if place or word.endswith(".sh") else os.path.basename(word) for place, word in enumerate(words[start:])
    ]


def _read_inner(program: list[str], nesting: int) -> ScriptChecks:
    """Find the checks in the script that a command gives to another shell."""
    if program and nesting < _MAX_NESTING and (program[0] in ("bash", "sh") or program[0].endswith(".sh")):
        options = "".join(word for word in program if re.fullmatch(r"-\w+", word))
        if given := next((word for word in program if word not in ("bash", "sh") and word[:1] != "-"), None):
            script = given if "c" in options else _text_of(given)
            return read_script(script, "e" in options or bool(re.match(r"#!.* -\w*e", script)), nesting + 1)
    return ScriptChecks(False, False, [])


def _has_examples(program: list[str]) -> bool:
    return program[1:3] == ["-m", "doctest"] and any(">>>" in _text_of(word) for word in program[3:])


def _text_of(path: str) -> str:
    with contextlib.suppress(OSError, ValueError), open(path, encoding="utf-8") as file:
        return file.read(_MAX_FILE_CHARS)
    return ""
