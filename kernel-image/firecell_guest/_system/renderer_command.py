"""The command line with which a kernel has Vega work out a chart. The agent tells that process by all of it."""

import sys
from pathlib import Path

RENDERER_COMMAND = [sys.executable, "-ISB", str(Path(__file__).parents[1] / "_results/charts/vega/renderer.py")]
