# ruff: noqa: SIM115
import atexit

f = open("partial.txt", "w")
f.write("before the error")
atexit.register(print, "handlers still run")
print({}["missing"])
