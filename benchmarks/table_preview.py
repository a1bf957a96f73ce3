"""Time a cell that displays a table of 100 rows, and one of ten million, from each library.

    uv run python benchmarks/table_preview.py

The tables are made beforehand. A trial is a whole `run` on an embedded sandbox, and the two sizes take turns.
"""

import argparse
import statistics
import sys
import time

from firecell import Sandbox

SIZES = (100, 10_000_000)
SETUP = """
import duckdb, numpy as np, pandas as pd, polars as pl, pyarrow as pa

def make(rows):
    numbers = np.arange(rows)
    return pa.table({
        "id": numbers,
        "price": numbers / 8,
        "sold": numbers.astype("datetime64[s]").astype("datetime64[us]"),
        "region": pa.array(["North", "South", "East", "West"]).take(numbers % 4),
    })

def stored(data):
    connection = duckdb.connect()
    connection.from_arrow(data).create("sales")
    return connection.table("sales")
"""
LIBRARIES = {
    "pandas": "make({}).to_pandas()",
    "polars": "pl.from_arrow(make({}))",
    "pyarrow": "make({})",
    "DuckDB": "stored(make({}))",
}


def run(box, code):
    execution = box.run(code)
    if execution.status != "ok":
        sys.exit(execution.to_text())
    return execution


def measure(making, trials):
    times = {rows: [] for rows in SIZES}
    with Sandbox(limits={"memory_mb": 4096}) as box:
        run(box, SETUP)
        for rows in SIZES:
            run(box, f"table_{rows} = {making.format(rows)}; table_{rows}")
        for _ in range(trials):
            for rows in SIZES:
                started = time.perf_counter()
                table = run(box, f"table_{rows}").results[0].table
                times[rows].append((time.perf_counter() - started) * 1000)
                if (table.total_rows, len(table.rows)) != (rows, 100):
                    sys.exit(f"a table of {rows:,} rows came back with {table.total_rows:,}")
    return [statistics.median(times[rows]) for rows in SIZES]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=30)
    trials = parser.parse_args().trials
    print(f"median of {trials} trials")
    for library, making in LIBRARIES.items():
        small, large = measure(making, trials)
        print(f"{library:8} {SIZES[0]} rows {small:6.1f} ms   {SIZES[1]:,} rows {large:6.1f} ms")


if __name__ == "__main__":
    main()
