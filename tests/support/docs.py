"""The manual's code blocks, and a network of their own to run them in."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

from support import FIRECELL, REPOSITORY, TOKEN, wait_for

PAGES = ["README.md", *sorted(str(page.relative_to(REPOSITORY)) for page in (REPOSITORY / "docs").rglob("*.md"))]
FILES = REPOSITORY / "tests/docs/files"
_MARKER = re.compile(r"<!-- example: (not run:|tested by|file|prints|as|usage)\s*(.*?)\s*-->\s*", re.DOTALL)
_PREFIXES = re.compile(r"\w+=.*|sudo|env|exec|uvx?|run|\$", re.DOTALL)


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str
    marker: str | None
    argument: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def is_run(self):
        return self.language in ("python", "sh") and self.marker in (None, "prints")


def blocks_of(page, text=None):
    tokens = MarkdownIt().parse((REPOSITORY / page).read_text() if text is None else text)
    blocks = []
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type in ("fence", "code_block"):
            comment = before.content.lstrip() if before and before.type == "html_block" else ""
            marker, argument = None, ""
            if comment.startswith("<!-- example"):
                marker, argument = found.groups() if (found := _MARKER.fullmatch(comment)) else ("unknown", comment)
            blocks.append(Block(page, token.map[0] + 1, token.info.strip(), token.content, marker, argument))
    return blocks


def examples(page, language):
    return [block.text for block in blocks_of(page) if block.language == language]


def simple_commands(script):
    """The words of each command in a shell script, without variables, sudo and the like before them."""
    lexer = shlex.shlex(script.replace("\\\n", " ").replace("\n", "\n;"), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = []
    for word in [*lexer, ";"]:
        if word and not word.strip(lexer.punctuation_chars):
            if words:
                yield words
            words = []
        elif words or not _PREFIXES.fullmatch(word):
            words.append(word)


class ExampleNetwork:
    """A network namespace with nothing in it but a gateway, at its default port, and a stand-in for other servers."""

    def __init__(self, folder, inside):
        self._folder = folder
        self._inside = inside
        self._environment = {
            "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
            "LANG": "C.UTF-8",
            "FIRECELL_URL": "http://127.0.0.1:8888",
            "FIRECELL_TOKEN": TOKEN,
        }

    @classmethod
    @contextlib.contextmanager
    def opened(cls, folder):
        # Root keeps its own users, so that its sandboxes are confined as they usually are.
        is_root = os.geteuid() == 0
        unshare = ["unshare", "--net", *([] if is_root else ["--map-current-user", "--keep-caps"])]
        with contextlib.ExitStack() as stack:

            def start(command, **options):
                process = stack.enter_context(subprocess.Popen(command, **options))
                stack.callback(process.terminate)
                return process

            holder = start([*unshare, sys.executable, FILES / "stand_in.py"], stdout=subprocess.PIPE)
            assert holder.stdout.readline() == b"ready\n"
            users = [] if is_root else ["--user", "--preserve-credentials"]
            network = cls(folder, ["nsenter", f"--target={holder.pid}", "--net", *users])
            log = folder / "gateway.log"
            serve = [*FIRECELL, "serve", "--backend=process", f"--data-dir={folder / 'data'}", "--pool=1"]
            serve.append("--on-stop=destroy")
            environment = {**network._environment, "FIRECELL_CONFIG": FILES / "gateway.toml", "SECRET": "not-a-secret"}
            output = stack.enter_context(log.open("wb"))
            gateway = start([*network._inside, *serve], env=environment, stdout=output, stderr=output)
            wait_for(lambda: "listening on" in log.read_text() or gateway.poll() is not None, 90)
            assert gateway.poll() is None, log.read_text()
            yield network

    def home_for(self, page):
        """Make the folder that a page's blocks share, with the repository's examples and the page's own files."""
        home = self._folder / "homes" / Path(page).with_suffix("")
        for name in ("notebooks", "examples"):
            shutil.copytree(REPOSITORY / name, home / name)
        if (given := FILES / Path(page).stem).is_dir():
            shutil.copytree(given, home, dirs_exist_ok=True)
        return home

    def run(self, block, home):
        program = [sys.executable, "-c"] if block.language == "python" else ["bash", "-euo", "pipefail", "-c"]
        return subprocess.run(
            [*self._inside, *program, block.text],
            cwd=home,
            env={**self._environment, "HOME": str(home)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=100,
        )
