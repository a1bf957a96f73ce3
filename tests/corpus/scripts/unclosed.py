# ruff: noqa: SIM115
import csv
import gzip
import logging
import sys
import zipfile

f = open("out.txt", "w")
f.write("never closed\n")
rows = csv.writer(open("rows.csv", "w", newline=""))
rows.writerow([1, 2])
packed = gzip.GzipFile("out.gz", "wb", mtime=0)
packed.write(b"never closed")
archive = zipfile.ZipFile("out.zip", "w")
archive.writestr(zipfile.ZipInfo("inside"), "never closed")
logging.basicConfig(filename="run.log")
logging.warning("logged")
sys.stdout = open("redirected.txt", "w")
print("to a file")
f.write("a last call\n")
