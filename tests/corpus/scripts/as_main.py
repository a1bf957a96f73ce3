import argparse
import asyncio
import builtins
import inspect
import multiprocessing
import os
import sys

import pandas as pd
import rich
import tqdm.auto


def square(n):
    return n * n


async def main():
    return await asyncio.to_thread(square, 3)


if __name__ == "__main__":
    print(
        argparse.ArgumentParser().parse_args(),
        sys.argv,
        sorted(name for name in globals() if name != "__annotations__"),
    )
    print(__file__ == os.path.abspath("as_main.py"), sys.path[0] == os.getcwd(), inspect.getsource(square))
    print(
        hasattr(builtins, "get_ipython"), hasattr(sys, "ps1"), rich.get_console().is_jupyter, tqdm.auto.tqdm.__mro__[1]
    )
    print(pd.DataFrame([range(30)]), asyncio.run(main()), type(sys.stdout))
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.map(square, [2]))
    sys.stdout.flush()
    sys.stdout.buffer.write(b"bytes\n")
    print(repr(sys.stdin.read()))
