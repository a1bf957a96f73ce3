"""Cells that take too much. Each is bounded by its own code too, in case its limit fails."""

SMALL = {"memory_mb": 256, "processes": 24, "disk_mb": 8, "open_files": 128, "output_mb": 1}

# Each process starts two more, six levels deep: 127 at most.
FORK_BOMB = """
import subprocess, time
bomb = 'b() { if (($1)); then b $(($1 - 1)) & b $(($1 - 1)) & fi; exec sleep 60; }; b 6'
subprocess.Popen(['bash', '-c', bomb], stderr=subprocess.DEVNULL)
time.sleep(2)
"""
THREAD_BOMB = """
import threading, time
for _ in range(100):
    threading.Thread(target=time.sleep, args=[60], daemon=True).start()
"""
MEMORY_HOG = "import time\nhoard = [b'x' * 10_000_000 for _ in range(60)]\ntime.sleep(20)"
CHILD_HOG = f"import subprocess, sys\nprint(subprocess.run([sys.executable, '-c', {MEMORY_HOG!r}]).returncode)"
DISK_FILLER = "import os; os.system('head -c 50000000 /dev/zero > /tmp/big')"
FILE_HOARDER = "held = []\nfor _ in range(500):\n    held.append(open('/dev/null'))"
FLOOD = "for _ in range(50):\n    print('x' * 100_000)"
SPINNER = "import time\nend = time.monotonic() + 30\nwhile time.monotonic() < end: pass"
# These give everything back as they fail.
TIDY_DISK_FILLER = "import tempfile\nwith tempfile.TemporaryFile() as file:\n    file.write(bytes(10_000_000))"
TIDY_FILE_HOARDER = """
import contextlib
with contextlib.ExitStack() as held:
    for _ in range(500):
        held.enter_context(open('/dev/null'))
"""
