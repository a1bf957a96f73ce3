"""Fuzz one target with atheris: `python tests/fuzz/run.py proxy -max_total_time=600`. The options are libFuzzer's.

A target is a file `target_NAME.py` in this folder, with `SEEDS`, a list of inputs, and `check(data)`, which raises
if the code under test misbehaves. An input that fails is written to the working directory.
"""

import importlib
import sys
import tempfile
from pathlib import Path

import atheris

# Instrumenting takes time, so only the parsers are.
PARSERS = [
    "firecell._kernels.cell",
    "firecell._kernels.results",
    "firecell._egress",
    "firecell._http",
    "firecell_guest._wire",
    "h11",
]

if __name__ == "__main__":
    program, name, *options = sys.argv
    sys.path.append(str(Path(__file__).parent.parent))
    with atheris.instrument_imports(include=PARSERS, enable_loader_override=False):
        target = importlib.import_module(f"target_{name}")
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(target.SEEDS):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([program, *options, corpus], target.check)
        atheris.Fuzz()
