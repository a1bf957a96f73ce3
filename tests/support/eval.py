"""Notebooks for `firecell eval`, and what it makes of them."""

import json
from xml.etree import ElementTree

import nbformat

from support import TOKEN, firecell


def cell(source, *tags, **fields):
    metadata = {"tags": list(tags)} if tags else {}
    return {"cell_type": "code", "source": source, "metadata": metadata, "outputs": [], **fields}


def save(path, *cells, **top):
    cells = [cell(one) if isinstance(one, str) else one for one in cells]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": cells, **top}, indent=1))
    return path


def save_tasks(folder, tasks):
    """Write a task list and its notebooks. `tasks` maps each id to its cells and settings."""
    lines = []
    for name, (cells, settings) in tasks.items():
        save(folder / f"{name}.ipynb", *cells)
        lines.append(json.dumps({"id": name, "notebook": f"{name}.ipynb", **settings}))
    (folder / "tasks.jsonl").write_text("\n".join(lines))
    return "tasks.jsonl"


def on(gateway):
    return {"FIRECELL_URL": gateway.url, "FIRECELL_TOKEN": TOKEN}


class Evaluation:
    def __init__(self, folder, *arguments, env, out="out", timeout=100):
        self.done = firecell("eval", *arguments, "--out", out, cwd=folder, env=env, timeout=timeout)
        self.out = folder / out
        assert self.done.returncode in (0, 1), self.done.stderr
        assert "Traceback" not in self.done.stderr
        self.results = results_in(self.out)

    def outcome(self, name):
        result = self.results[name]
        return result["status"], result["cause"], result["failed_cell"]

    def executed(self, name):
        """Read an executed notebook, and validate it as it is on disk: nbformat's reader would mend its ids."""
        text = (self.out / self.results[name]["executed"]).read_text()
        assert list(nbformat.validator.iter_validate(json.loads(text))) == []
        return nbformat.reads(text, 4)

    def folder_of(self, name):
        return (self.out / self.results[name]["executed"]).parent

    def junit(self):
        return ElementTree.parse(self.out / "junit.xml").getroot()


def results_in(out):
    return {result["id"]: result for result in map(json.loads, (out / "results.jsonl").read_text().splitlines())}


def printed(run, name, place):
    return run.executed(name).cells[place].outputs[0].text.strip()


def held_by(gateway):
    return {one["id"] for kind in ("sandboxes", "checkpoints") for one in gateway.http.get(f"/v1/{kind}").json()}
