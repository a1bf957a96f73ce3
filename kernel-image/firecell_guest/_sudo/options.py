"""sudo's command line, as a request for the monitor."""

import getopt
import grp
import os
import pwd
import re
from typing import Any

USAGE = """\
usage: sudo [-bEHknS] [-D folder] [-g group] [-u user] [--preserve-env=names] [VAR=value] [-i | -s] [command ...]
       sudo -h | -K | -k | -l | -V | -v"""

_LONG = {
    "askpass": "A", "background": "b", "bell": "B", "chdir=": "D", "group=": "g", "help": "h", "list": "l",
    "login": "i", "no-update": "N", "non-interactive": "n", "preserve-env": "E", "prompt=": "p",
    "remove-timestamp": "K", "reset-timestamp": "k", "set-home": "H", "shell": "s", "stdin": "S", "user=": "u",
    "validate": "v", "version": "V",
}  # fmt: skip
_SHORT = "".join(letter + ":" * name.endswith("=") for name, letter in _LONG.items())
_LETTERS = {name.removesuffix("="): letter for name, letter in _LONG.items()}
# Besides what sudo usually keeps, all that a program needs in order to reach the network.
_KEPT = re.compile(
    r"(COLOR)?TERM|DISPLAY|LANG(UAGE)?|LC_\w+|TZ|DEBIAN_FRONTEND|(?i:\w+_proxy)|(FIRECELL|PIP)_\w+|SSL_CERT_\w+"
    r"|\w+_CA_BUNDLE"
)


class UsageError(Exception):
    pass


def parse(words: list[str]) -> tuple[dict[str, str], dict[str, str], list[str]]:
    """Return the options by their letters, the variables to set, and the command."""
    options, variables = dict[str, str](), dict[str, str]()
    while True:
        try:
            # getopt has no optional arguments.
            spelled = [word.replace("--preserve-env=", "--with=", 1) for word in words]
            found, rest = getopt.getopt(spelled, _SHORT, [*_LONG, "with="])
        except getopt.GetoptError as error:
            raise UsageError(f"{error}\n{USAGE}") from None
        for name, value in found:
            if name == "--with":
                variables |= {one: os.environ[one] for one in value.split(",") if one in os.environ}
            else:
                options[_LETTERS.get(name[2:], name[1:])] = value
        words = words[len(words) - len(rest) :]
        if not (words and re.match(r"[^=/]+=", words[0])):
            return options, variables, words
        name, _, value = words.pop(0).partition("=")
        variables[name] = value


def request_for(options: dict[str, str], variables: dict[str, str], command: list[str]) -> dict[str, Any]:
    if "i" in options and ("s" in options or "E" in options):
        raise UsageError("-i goes with neither -s nor -E")
    caller = _account(f"#{os.getuid()}")
    target = _account(options.get("u", caller.pw_name if "g" in options else "root"))
    gid = _group(options["g"]) if "g" in options else target.pw_gid
    program, argv = _with_shell(options, command, caller, target)
    keeps_all, starts_at_home = "E" in options, "i" in options and os.path.isdir(target.pw_dir)
    env = {name: value for name, value in os.environ.items() if name != "PATH" and (keeps_all or _KEPT.fullmatch(name))}
    env |= {"USER": target.pw_name, "LOGNAME": target.pw_name, "SUDO_COMMAND": " ".join([program, *argv[1:]])[:4096]}
    env |= {"SUDO_USER": caller.pw_name, "SUDO_UID": str(os.getuid()), "SUDO_GID": str(os.getgid())}
    if not keeps_all or "H" in options:
        env |= {"HOME": target.pw_dir, "SHELL": target.pw_shell}
    return {
        "program": program,
        "argv": argv,
        "env": env | variables,
        "uid": target.pw_uid,
        "gid": gid,
        "groups": os.getgrouplist(target.pw_name, target.pw_gid),
        "cwd": os.path.abspath(options.get("D") or (target.pw_dir if starts_at_home else ".")),
        "umask": os.umask(0) | 0o022,
    }


def _with_shell(
    options: dict[str, str], command: list[str], caller: pwd.struct_passwd, target: pwd.struct_passwd
) -> tuple[str, list[str]]:
    """Return the program and its arguments. As in sudo, a shell gets a command with all but `$` escaped."""
    escaped = (re.sub(r"[^\w$-]", r"\\\g<0>", word) or "''" for word in command)
    script = ["-c", " ".join(escaped)] if command else []
    if "i" in options:
        return target.pw_shell, [f"-{os.path.basename(target.pw_shell)}", *script]
    if "s" in options:
        return (shell := os.environ.get("SHELL") or caller.pw_shell), [shell, *script]
    if not command:
        raise UsageError(f"there is no command\n{USAGE}")
    return command[0], command


def _account(name: str) -> pwd.struct_passwd:
    is_number = name[:1] == "#" and name[1:].isdecimal()
    try:
        return pwd.getpwuid(int(name[1:])) if is_number else pwd.getpwnam(name)
    except KeyError:
        if not is_number:
            raise UsageError(f"unknown user {name}") from None
        return pwd.struct_passwd((name, "x", int(name[1:]), os.getgid(), "", "/", "/bin/sh"))


def _group(name: str) -> int:
    try:
        return int(name[1:]) if name[:1] == "#" and name[1:].isdecimal() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise UsageError(f"unknown group {name}") from None
