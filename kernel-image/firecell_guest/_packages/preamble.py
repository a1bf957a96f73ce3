"""Recognise the cells that open a notebook by installing packages or writing files, and leave nothing in a kernel."""

import re

_IN_A_SHELL = re.compile(r"%%(?:bash|sh|writefile\s.*)")
# `install` follows its `%pip` with a test of the exit code.
_STATELESS_LINE = re.compile(r"#.*|!.*|%pip\s.*|%%capture|if _exit_code:|raise .*|")


def is_preamble(code: str) -> bool:
    lines = [line.strip() for line in code.strip().replace("\\\n", " ").splitlines()]
    return bool(lines and _IN_A_SHELL.fullmatch(lines[0])) or all(map(_STATELESS_LINE.fullmatch, lines))
