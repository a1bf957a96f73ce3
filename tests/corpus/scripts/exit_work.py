import atexit
import pathlib
import tempfile
import threading
import time


class Farewell:
    def __del__(self):
        print("finalized", GREETING)


def late():
    time.sleep(0.3)
    pathlib.Path("thread.txt").write_text("from a thread")


GREETING = "with its globals"
farewell = Farewell()
scratch = tempfile.TemporaryDirectory(dir=".")
pathlib.Path(scratch.name, "gone.txt").touch()
pathlib.Path("empty").mkdir()
atexit.register(lambda: print("at exit", pathlib.Path("thread.txt").read_text()))
threading.Thread(target=late).start()
