# ruff: noqa: SIM115
import sys

open("before-exit.txt", "w").write("kept")
sys.exit("a message, and so a failure")
