# ruff: noqa: SIM115, UP045
import copyreg
import io
import sys
import zipfile
from typing import Optional

sys.stderr.reconfigure(errors="replace")
sys.stdout.reconfigure(encoding="utf-8")
print(sys.stdout.name, sys.stdout.errors, flush=True)
sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8")


class Row:
    def __init__(self):
        self.text = "é"


def find() -> Optional[Row]:
    return Row()


copyreg.pickle(Row, lambda row: (Row, ()))
f = open("out.txt", "w")
f.write(find().text)
archive = zipfile.ZipFile("out.zip", "w")
archive.writestr(zipfile.ZipInfo("inside"), "never closed")
print(find().text)
