"""Marks of a sandbox's files, and putting the files back as they were."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import wait_for
from support.restart import Site

SCENARIOS = Path(__file__).parents[1] / "support/programs/file_history.py"
FOLDERS = "/home/user /workspace /mnt/data /tmp /dev/shm /var/cache"
SET_UP = f"""
import os, sqlite3, numpy
for folder in {FOLDERS.split()}:
    os.makedirs(f"{{folder}}/old/inner")
    with open(f"{{folder}}/old/inner/file", "wb") as file:
        file.write(os.urandom(100_000))
array = numpy.memmap("array", mode="w+", shape=10_000)
database = sqlite3.connect("database", isolation_level=None)
database.executescript("create table t (n); insert into t values (1)")
open("locked", "w").close(); os.chmod("locked", 0)
os.chdir("old/inner")
"""
LISTING = f"!find {FOLDERS} -xdev -printf '%p %m %n %T@\\n' -type f -readable -exec sha1sum {{{{}}}} + | sort"
MISCHIEF = f"""
array[0] += 1
database.execute("insert into t values (2)")
os.system("for one in {FOLDERS}; do rm $one/old/inner/file; mv $one/old $one/new; done; chmod 600 ~/locked")
with open("filler", "wb") as file:
    file.write(bytes(2**25))
"""


def test_files_come_back_as_a_full_reading_found_them(tmp_path):
    done = subprocess.run([sys.executable, "-P", SCENARIOS, tmp_path, "0", "5"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-100:] + done.stderr
    assert done.stdout.endswith("random_operations 4\n")


@pytest.mark.process_only
@pytest.mark.as_ordinary_user
def test_a_failed_atomic_cell_leaves_every_writable_folder_as_it_was(new_box):
    with new_box(limits={"disk_mb": 16}) as box:
        assert box.run(SET_UP).error is None
        before = box.run(LISTING).stdout
        assert before.count("/old/inner/file") == 12
        assert box.run("1", atomic=True).files == []
        failed = box.run(MISCHIEF, atomic=True)
        assert ("No space left" in failed.error.message, failed.rolled_back) == (True, True)
        after = box.run(LISTING)
        assert (after.stdout, after.files) == (before, [])
        probe = "print(array[0], database.execute('select * from t').fetchall(), os.getcwd())"
        assert box.run(probe).stdout == "0 [(1,)] /home/user/old/inner\n"


@pytest.mark.process_only
def test_the_hosts_copy_outlives_a_gateway_and_goes_with_its_sandbox(backend, tmp_path):
    def stored():
        return {path.name.partition("-")[0] for path in tmp_path.glob("data/run/*/doors/*.files")}

    with Site(tmp_path, backend) as site:
        site.start()
        kept, expiring, plain = boxes = [site.create() for _ in range(3)]
        for box in boxes:
            site.write(box, "file", "old " * 1000)
            site.run(box, "1", atomic=box != plain)
        assert stored() == {kept, expiring}
        waits = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)"
        cell = site.begin(kept, f"open('file', 'w').close()\n{waits}", atomic=True)
        site.ask("PATCH", f"sandboxes/{expiring}", ttl=1)
        site.stop()
        wait_for(lambda: stored() == {kept})
        site.start()
        site.ask("POST", f"sandboxes/{kept}/interrupt")
        assert site.outcome(kept, cell)["rolled_back"]
        assert site.value(kept, "open('file').read() == 'old ' * 1000") == "True"
        site.ask("DELETE", f"sandboxes/{kept}")
        wait_for(lambda: not stored())
