"""Time 40 short data-analysis notebooks with `firecell eval`, beside nbclient on local kernels.

    uv run python benchmarks/eval_notebooks.py

Each side is one command, timed from its start to its exit, with the same number of notebooks running at once. Both
give each notebook a new kernel and write the executed notebooks, whose outputs are then checked against each other.
"""

import argparse
import json
import os
import platform
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nbformat

TARGET_RATIO = 3
NOTEBOOKS = 40
ROWS = 2000

IMPORTS = "import matplotlib.pyplot as plt\nimport numpy as np\nimport pandas as pd"
ANALYSES = [
    (
        "by_region = sales.groupby('region')['revenue'].agg(['count', 'sum', 'mean']).round(2)\nby_region",
        "by_region['sum'].plot.bar(title='Revenue by region', rot=0);",
    ),
    (
        "monthly = sales.pivot_table(index=sales['day'].dt.month, columns='region', values='revenue')\nmonthly",
        "monthly.plot(title='Mean order by month');",
    ),
    (
        "sales[['units', 'price', 'revenue']].describe()",
        "plt.hist(sales['revenue'], bins=30)\nplt.xlabel('revenue')\nplt.show()",
    ),
    (
        "slope, level = np.polyfit(sales['price'], sales['revenue'], 1)\nsales[['units', 'price', 'revenue']].corr()",
        "plt.scatter(sales['price'], sales['revenue'], s=4)\nplt.plot([1, 50], [level + slope, level + 50 * slope]);",
    ),
]


def generate(folder):
    for number in range(NOTEBOOKS):
        chance, name = random.Random(number), f"sales-{number:02}"
        rows = [
            f"2024-{chance.randint(1, 12):02}-{chance.randint(1, 28):02},{chance.choice(['North', 'South', 'West'])},"
            f"{chance.randint(1, 20)},{chance.uniform(1, 50):.2f}"
            for _ in range(ROWS)
        ]
        (folder / f"{name}.data").mkdir(parents=True)
        (folder / f"{name}.data/sales.csv").write_text("\n".join(["day,region,units,price", *rows]))
        sources = [
            IMPORTS,
            f"sales = pd.read_csv('{name}.data/sales.csv', parse_dates=['day'])\n"
            "sales['revenue'] = sales['units'] * sales['price']\nsales.head()",
            *ANALYSES[number % len(ANALYSES)],
            "print(f\"{len(sales)} orders brought {sales['revenue'].sum():,.2f}\")",
        ]
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
        nbformat.write(notebook, folder / f"{name}.ipynb")


def execute_with_nbclient(path, out):
    from nbclient import NotebookClient

    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, kernel_name="python3", resources={"metadata": {"path": str(path.parent)}}).execute()
    nbformat.write(notebook, out / path.name)


def run_nbclient(folder, out, jobs):
    """Run the notebooks with nbclient, in workers that last so that each imports it only once."""
    out.mkdir()
    with ProcessPoolExecutor(jobs) as workers:
        list(workers.map(execute_with_nbclient, sorted(folder.glob("*.ipynb")), [out] * NOTEBOOKS))


def timed(command, environment):
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - started


def shown(path):
    """Return the text of each output, and whether it has a picture."""
    outputs = [output for cell in nbformat.read(path, 4).cells for output in cell.outputs]
    return [
        (one.text, False) if "text" in one else (one.data["text/plain"], "image/png" in one.data)
        for one in outputs
        if one.get("name") != "stderr"
    ]


def check_agreement(ours, theirs):
    executed = [ours / json.loads(line)["executed"] for line in (ours / "results.jsonl").read_text().splitlines()]
    if len(executed) != NOTEBOOKS or any(shown(path) != shown(theirs / path.name) for path in executed):
        sys.exit("the two sides' outputs differ")


def measure(folder, jobs, rounds):
    generate(notebooks := folder / "notebooks")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FIRECELL_")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    # Fills the page cache and matplotlib's list of fonts.
    timed([sys.executable, "-c", f"import ipykernel, nbclient\n{IMPORTS}"], environment)
    times = {"firecell": [], "nbclient": []}
    for number in range(rounds):
        ours, theirs = folder / f"firecell-{number}", folder / f"nbclient-{number}"
        command = [sys.executable, "-m", "firecell", "eval", notebooks, "--out", ours, "--backend=process"]
        times["firecell"].append(timed([*command, "--jobs", jobs], environment))
        command = [sys.executable, __file__, "--as-nbclient", notebooks, theirs]
        times["nbclient"].append(timed([*command, "--jobs", jobs], environment))
        check_agreement(ours, theirs)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--as-nbclient", nargs=2, type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_nbclient:
        return run_nbclient(*arguments.as_nbclient, arguments.jobs)
    with tempfile.TemporaryDirectory() as folder:
        times = measure(Path(folder), arguments.jobs, arguments.rounds)
    print(
        f"{NOTEBOOKS} notebooks, {arguments.jobs} at once, {os.cpu_count()} cores, Python {platform.python_version()}"
    )
    for name, samples in times.items():
        print(f"{name:9} median {statistics.median(samples):5.1f} s   ({', '.join(f'{one:.1f}' for one in samples)})")
    ratio = statistics.median(times["nbclient"]) / statistics.median(times["firecell"])
    print(f"firecell is {ratio:.1f} times faster; the target is {TARGET_RATIO}")
    return 0 if ratio >= TARGET_RATIO else 1


if __name__ == "__main__":
    sys.exit(main())
