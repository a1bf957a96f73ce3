# ruff: noqa: SIM115
f = open("out.txt", "w")
f.write("kept")
exit()
print("not reached")
