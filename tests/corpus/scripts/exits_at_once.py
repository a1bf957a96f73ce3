# ruff: noqa: SIM115
import os

f = open("unflushed.txt", "w")
f.write("lost, as with python")
os._exit(3)
