"""Large values in a serialized snapshot: shared memory stays shared, forks map it, and saving never kills a kernel."""

import pytest

from support import stdout_of

pytestmark = [pytest.mark.process_only, pytest.mark.on_newest_python]

# Each view is drawn from any array before it, and some bases are dropped.
SHARING = """
import array, random, numpy as np, pandas as pd, polars as pl, types
from numpy.lib.stride_tricks import sliding_window_view
draw = random.Random(15)
def base(rows):
    numbers = np.arange(rows * 24)
    return draw.choice([
        lambda: numbers.reshape(rows, 4, 6).copy(), lambda: numbers.astype('>f4').reshape(rows, 24).copy('F'),
        lambda: numbers.reshape(rows, 4, 6).transpose(1, 0, 2) + 1, lambda: numbers.astype('M8[s]'),
        lambda: numbers[:9000].astype(str).astype(object).reshape(-1, 8).copy(),
        lambda: np.frombuffer(raw), lambda: np.frombuffer(memoryview(typed)[2:], 'i4'),
        lambda: np.ma.masked_less(numbers, 3), lambda: numbers.view([('a', 'i4'), ('b', 'i4')]).view(np.recarray),
    ])()
def view(of):
    if of.dtype.names: return of['b']
    return draw.choice([
        lambda: of[1:], lambda: of[::-2], lambda: of.T, lambda: of[..., :3], lambda: of[None],
        lambda: np.broadcast_to(of, (2, *of.shape)),
    ])()
raw, typed, held = bytearray(80_000), array.array('i', range(99)), []
for _ in range(40):
    family = [base(draw.choice([1, 10, 1000]))]
    for _ in range(3): family.append(view(draw.choice(family)))
    held += [types.SimpleNamespace(array=one) for one in family[draw.randrange(3):]]
del family
w = np.zeros(2); p = {'a': w[:1]}; big = np.zeros(10**6); part = big[5:]; windows = sliding_window_view(big, 10**5)
names = np.array(list('abcd'), 'T'); odd = names[::-2]
given = np.arange(30_000.0); frame = pd.DataFrame({'g': given}, copy=False); seen = frame['g'].to_numpy()
table = pd.DataFrame({'n': np.arange(30_000), 's': 'some text', 'o': pd.Series(['a'] * 30_000, dtype=object)})
column, top, indexed, light = table['n'], table[:20_000], table.set_index('n'), table.copy(False)
lone = pd.Series([1, 2]); index = pd.Index(lone)
polar = pl.DataFrame({'n': range(99_999)}).with_columns(
    s=pl.format('a long enough text {}', 'n'), d=pl.col('n').cast(pl.Datetime('ms', 'UTC')), l=pl.concat_list('n'),
    k=pl.lit('k', pl.Categorical), m=pl.when(pl.col('n') > 5).then(1.5))
polar = pl.concat([polar, polar[7:]], rechunk=False); lazy = polar.lazy().filter(pl.col('n') < 2)
texts = [one * 70_000 + end for one, end in [('a', ''), ('é', 'a'), ('a', '€'), ('\\ud83d\\ude00', ''), ('é', '😀')]]
word, inner = 'shared' + str(1), []
items = [*map(str, range(70_000)), word, inner, ..., 2**70, None, True, b'b', texts[1]]; items.append(items)
"""
PROBE = """
import hashlib
def digest(value): return hashlib.md5(ascii(value).encode()).hexdigest()
for place, one in enumerate(held):
    if one.array.flags.writeable and one.array.size: one.array[(0,) * one.array.ndim] = place
for one in held:
    print(type(one.array), one.array.dtype, one.array.shape, one.array.flags.writeable, digest(one.array.tolist()))
w[0] = big[6] = given[0] = 7; names[3] = 'a string too long to be kept in place'
print(digest(raw), typed, p, p['a'].base is w, w.flags.owndata, part.base is big)
print(windows[1, 5], odd, seen[0], frame.g[0])
print(np.shares_memory(column.to_numpy(), top['n'].to_numpy()))
column[0], top.loc[1, 'n'], light.loc[2], table.loc[3], lone[0] = -1, -2, [-3, 'x', 'y'], [-4, 'z', 'z'], -5
print(column[:4], top[:4], light[:4], table[:4], indexed[:4], index)
print(polar.schema, digest(polar.rows()[::99]), lazy.collect().rows(), [*map(digest, texts)], digest(items))
print(items[-1] is items, items[-2] is texts[1], items[70_000] is word, items[70_001] is inner)
"""
OWN_MB = "print(int(open('/proc/self/status').read().split('RssAnon:')[1].split()[0]) // 1024)"


def test_what_shared_memory_still_does_and_nothing_else(box):
    stdout_of(box, SHARING)
    with box.fork()[0] as child, child.fork()[0] as grandchild:
        assert stdout_of(grandchild, PROBE).splitlines() == stdout_of(box, PROBE).splitlines()


def test_sandboxes_from_a_snapshot_share_its_arrays_and_outlive_it(box, new_box):
    stdout_of(box, "import numpy as np, pandas as pd, pyarrow as pa; few = np.ones(10**7)[5:9]")
    stdout_of(
        box, "a = np.ones(2**22); t = pd.DataFrame({'s': pd.array(pa.repeat('x' * 320, 10**5), 'str')}); u = t[:]"
    )
    checkpoint = box.checkpoint()
    assert checkpoint.size_bytes < 70 * 2**20
    with new_box(checkpoint=checkpoint) as one, new_box(checkpoint=checkpoint) as other, new_box() as empty:
        box.checkpoints.delete(checkpoint)
        assert stdout_of(one, "a += 1; print(a.sum())") == f"{2.0**23}"
        assert stdout_of(other, "print(a.sum(), t.s.str.endswith('x').sum(), few.sum())") == f"{2.0**22} 100000 4.0"
        assert int(stdout_of(other, OWN_MB)) < int(stdout_of(empty, OWN_MB)) + 24 < int(stdout_of(one, OWN_MB))
        before = int(stdout_of(one, OWN_MB))
        assert int(stdout_of(one, f"del a; {OWN_MB}")) < before - 24


def test_a_large_snapshots_files_are_restored_after_its_modules_load_and_are_no_cells_changes(box):
    box.files.write("eager.py", "import glob, os; open('7.txt', 'w').close(); [*map(os.remove, glob.glob('*.bin'))]")
    stdout_of(box, "import eager, os, pathlib\nfor n in range(400): pathlib.Path(f'{n}.txt').write_text(str(n))")
    box.files.write("large.bin", b"x" * 2**22)
    with box.fork(accept_loss=True)[0] as child:
        run = child.run("print(open('7.txt').read(), open('large.bin').read().count('x')); os.remove('8.txt')")
    assert (run.stdout, [file.path for file in run.files]) == (f"7 {2**22}\n", ["8.txt"])


TRAPS = """
import ctypes, os, numpy as np
def trap(act): return type('Trap', (), {'__reduce__': lambda _: act()})()
def grow(held=[]):
    while True: held.append(bytearray(2**22))
before, kernel = [1], os.getpid()
crashes, exits, grows = trap(lambda: ctypes.string_at(0)), [trap(lambda: os._exit(3))], trap(grow)
hangs, vast, after = trap(lambda: os.read(os.pipe()[0], 1)), np.zeros(2**27), [before]
"""
# Each of these is too large to be copied into the room that is left.
FULL = """
import os, numpy as np, pandas as pd, polars as pl
class Row:
    def __init__(self, n): self.n = n
    def __getstate__(self): return vars(self)
kernel, text, data, row = os.getpid(), 'é' * 45_000_000, b'x' * 45_000_000, Row(1)
words, column = [*map(str, range(700_000))], pd.Series([*map(str, range(600_000))], dtype=object)
strided, frame = np.ones(2**22)[::2], pl.DataFrame({'n': np.arange(2**22)})
rows = [Row(n) for n in range(400_000)]
"""
TAMPERING = """
import ctypes, errno, fcntl, glob, mmap, os, numpy as np
def tamper():
    path = next(one for one in glob.glob('/proc/self/fd/*') if os.path.realpath(one).endswith('variables.bin'))
    file, libc = int(os.path.basename(path)), ctypes.CDLL(None, use_errno=True)
    def lease(command):
        if libc.syscall({'x86_64': 72}.get(os.uname().machine, 25), file, ctypes.c_long(command), fcntl.F_RDLCK):
            raise OSError(ctypes.get_errno(), '')
    found = [os.readlink(path)[:10]]
    for attempt in [
        lambda: os.fchmod(file, 0o777), lambda: os.utime(file), lambda: os.setxattr(file, 'user.a', b'a'),
        lambda: os.open(path, os.O_RDWR | os.O_TRUNC), lambda: os.fchown(file, -1, os.getgid()),
        lambda: os.write(file, b'a'), lambda: os.ftruncate(file, 0), lambda: mmap.mmap(file, 8),
        lambda: os.open('..', os.O_PATH, dir_fd=file), lambda: lease(1024), lambda: lease(1024 + 2**32),
    ]:
        try: found.append(attempt())
        except OSError as error: found.append(errno.errorcode[error.errno])
    return found
class Tampering:
    def __reduce__(self): return tamper, ()
large, outcomes = np.ones(2**20), Tampering()
"""
CHECK_FULL = (
    "print(text.count('é'), len(data), words[-1], column.iloc[-1], strided.sum(), frame['n'].sum(), row.n, len(fill))"
)


@pytest.mark.as_ordinary_user
def test_a_variable_that_would_kill_or_hang_the_kernel_costs_only_itself(new_box):
    with new_box(limits={"memory_mb": 256}) as box:
        stdout_of(box, TRAPS)
        checkpoint = box.checkpoint()
        assert checkpoint.lost_variables == ["crashes", "exits", "grows", "hangs", "vast"]
        for reason in ("segmentation fault", "exit code 3", "not enough memory", "does not end", "far more room"):
            assert reason in str(checkpoint.losses)
        run = box.run("print(kernel == os.getpid(), open('/proc/self/oom_score_adj').read().strip() != '0')")
        assert (run.stdout, run.state_lost, run.limits_hit) == ("True True\n", False, {})
        with new_box(checkpoint=checkpoint, accept_loss=True) as copy:
            assert stdout_of(copy, "print(after[0] is before)") == "True"


def test_a_nearly_full_sandbox_is_saved_but_for_what_needs_more_memory(new_box):
    with new_box(limits={"memory_mb": 448}) as box:
        if "memory_mb" in box.info().soft_limits:
            pytest.skip("only a cgroup tells exactly how full a sandbox is")
        stdout_of(box, FULL)
        used = box.run("1").usage.peak_memory_bytes
        stdout_of(box, f"fill = np.ones({int(0.92 * 448 * 2**20) - used}, 'u1')")
        with box.fork(accept_loss=True)[0] as child:
            assert child.info().lost_variables == ["rows"]
            assert stdout_of(child, CHECK_FULL) == stdout_of(box, CHECK_FULL)
        assert stdout_of(box, "print(kernel == os.getpid(), len(rows))") == "True 400000"


def test_the_frozen_copies_of_checkpoints_make_way_for_a_save(new_box):
    with new_box(limits={"memory_mb": 448}) as box:
        stdout_of(box, "import numpy as np; a = np.ones(160 * 2**17)")
        first = box.checkpoint()
        stdout_of(box, "a += 1; b = type('B', (), {'__reduce__': lambda _: (int, (len(b'x' * int(a[0] * 2**26)),))})()")
        assert box.checkpoint().losses == []
        box.rollback(first)
        assert stdout_of(box, "print(a.max())") == "1.0"


@pytest.mark.as_ordinary_user
def test_the_code_in_a_snapshot_cannot_change_the_stored_file(box):
    stdout_of(box, TAMPERING)
    with box.fork()[0] as child:
        assert stdout_of(child, "print(*outcomes)").split() == [
            "/snapshots",
            *["EROFS"] * 5,
            *["EBADF", "EINVAL", "EACCES", "ENOTDIR", "ENOSYS", "ENOSYS"],
        ]
