"""What comes through a snapshot intact, and how a backend without exact snapshots names the rest."""

import sys

import pytest

from firecell import Sandbox, SnapshotUnusable, VariablesNotCarried
from support import Gateway, stdout_of, wait_for

pytestmark = pytest.mark.on_newest_python

# Each is some code, and what must be true after it in another sandbox.
CASES = [
    ("a = [1]; b = {'k': a}; a.append(a)", "b['k'] is a and a[1] is a"),
    ("rate = 1\ndef price(): return rate", "[exec('rate = 2', globals()), price()][1] == 2"),
    ("def bump():\n    global bumped\n    bumped = 1", "[bump(), bumped][1] == 1"),
    (
        "def pair():\n    n = 0\n    def up():\n        nonlocal n; n += 1\n    return up, lambda: n\nup, now = pair()",
        "[up(), now()][1] == 1",
    ),
    (
        "import dataclasses, enum, functools\n"
        "class Base:\n    def m(self): return rate\n"
        "@dataclasses.dataclass\nclass Point(Base):\n    x: int\n"
        "    tags: list = dataclasses.field(default_factory=list)\n"
        "    def m(self): return super().m()\n    @functools.cached_property\n    def twice(self): return 2 * self.x\n"
        "Side = enum.Enum('Side', 'L R'); point, side = Point(1), Side.L",
        "point == Point(1) and Point(1).tags == [] and point.m() == rate and point.twice == 2 and side is Side.L",
    ),
    (
        "class Plugin:\n    known, size = [], 0\n    def __init_subclass__(kind, key): kind.known.append(key)\n"
        "class Csv(Plugin, key='csv'):\n    z, size, a = 1, 0, 2\n    class Row: __slots__ = ('x', '__y')\n"
        "row = Csv.Row(); row.x = 1",
        "[type('Tsv', (Plugin,), {}, key='tsv'), Plugin.known][1] == ['csv', 'tsv'] and row.x == 1"
        " and [*vars(Csv)].index('z') < [*vars(Csv)].index('size') < [*vars(Csv)].index('a')"
        " and not hasattr(row, '__dict__') and type(row).__qualname__ == 'Csv.Row'",
    ),
    (
        "import typing\n"
        "class Pair(typing.NamedTuple):\n    x: int\n    y: int = 2\n    def total(self): return sum(self)\n"
        "class Entry(typing.TypedDict, total=False):\n    key: str\n"
        "two = Pair(1)",
        "two == Pair(1) and two._replace(x=3).total() == 5 and not hasattr(two, '__dict__')"
        " and Entry(key='k') == {'key': 'k'} and 'key' in Entry.__optional_keys__",
    ),
    (
        "class Planet(enum.Enum):\n    EARTH = TERRA = (6, 1)\n    def __init__(self, mass, moons): self.mass = mass\n"
        "class Unit(str, enum.Enum):\n    M = ('m', 'metre')\n    def __new__(kind, sign, label):\n"
        "        one = str.__new__(kind, sign); one._value_, one.label = sign, label; return one\n"
        "class Mode(enum.Flag):\n    NONE = 0; R = 1; W = 2; X = 4; RW = 3\n"
        "planet, modes = Planet.EARTH, [Mode.RW, Mode.R | Mode.X, ~Mode.R]",
        "planet.mass == 6 and Planet['TERRA'] is planet and Unit('m').label == 'metre' and Unit.M == 'm'"
        " and modes == [Mode['RW'], Mode(5), Mode(6)] and modes[0].name == 'RW' and len(Mode) == 3",
    ),
    (
        "class Tally: _count = 0\nclass Own(Tally): _count = 0",
        "[setattr(Tally, '_count', 1), Own._count][1] == 0",
    ),
    ("@functools.cache\ndef noted(): pass\nnoted.calls = 1", "noted.calls == 1 and noted.cache_parameters()"),
    ("@functools.cache\ndef fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)", "fib(30) == 832040"),
    (
        "class Odd(Exception):\n    def __init__(self, a, b): super().__init__(a); self.b = b\nodd = Odd(1, 2)",
        "(odd.args, odd.b) == ((1,), 2)",
    ),
    ("with open('closed.txt', 'w') as file: file.write('x')", "file.closed and file.name == 'closed.txt'"),
    ("import tempfile\nwith tempfile.NamedTemporaryFile() as temporary: temporary.write(b'x')", "temporary.closed"),
    ("import io, os, sys; out, text = sys.stdout, io.StringIO('x'); env = os.environ", "out is sys.stdout"),
    ("os.environ['SET'] = 'é'; del os.environ['SHELL']", "env is os.environ and 'SHELL' not in env and env['SET']"),
    ("import xml.dom.minidom", "xml.dom.minidom.parseString('<a/>')"),
    (
        "os.makedirs('lib'); open('lib/own.py', 'w').write('class Own: pass'); sys.path.append('/home/user/lib')\n"
        "import own; owned = own.Own(); os.chdir('lib')",
        "isinstance(owned, own.Own) and os.getcwd() == '/home/user/lib'",
    ),
    (
        "import numpy as np; whole = np.arange(100_000.0).reshape(-1, 10); part = whole[5:, ::-2]",
        "[part.fill(-1), whole[5, 9], whole[5, 8]][1:] == [-1, 58]",
    ),
    (
        "columns = np.asfortranarray(whole); strided = np.arange(10**6)[::3]; days = np.arange(10**5).astype('M8[D]')",
        "columns[7, 3] == 73 and strided[-1] == 999_999 and str(days[1]) == '1970-01-02'",
    ),
    (
        "swapped = np.arange(8, dtype='>i4')[::2]; fixed = np.arange(8)[::2]; fixed.flags.writeable = False",
        "swapped.dtype.str == '>i4' and swapped.tolist() == fixed.tolist() == [0, 2, 4, 6]"
        " and not fixed.flags.writeable",
    ),
    (
        "import pandas as pd\nframe = pd.DataFrame({'n': range(20_000), 's': 'text', 'k': pd.array([1] * 20_000)})\n"
        "series = frame['k']; twin = pd.Series(series); other = frame[['s']].assign(k=series)\n"
        "light = frame.copy(False)",
        '[exec(\'twin[0] = 5; other.loc[1, "k"] = 6; light.loc[0] = [7, "new", 7]\')] and frame.loc[0].tolist() =='
        " [0, 'text', 1] and series.sum() == frame['k'].sum() == 20_000 and light.loc[0, 's'] == 'new'",
    ),
    ("import matplotlib.pyplot as plt; figure, axes = plt.subplots(); axes.bar(['a'], [2])", "axes.figure is figure"),
    (
        "plt.rcParams['lines.linewidth'] = 7; pd.set_option('display.max_rows', 7); np.set_printoptions(precision=2)",
        "plt.rcParams['lines.linewidth'] == pd.options.display.max_rows == 7 and str(np.array([1 / 3])) == '[0.33]'",
    ),
    (
        "limits = np.finfo('f4'); defaults = plt.rcParamsDefault",
        "limits.bits == 32 and defaults is plt.rcParamsDefault",
    ),
    (
        "import fractions, itertools as it\n"
        "def iterators():\n"
        "    made = [it.count(5), it.count(2**70, -3), it.count(fractions.Fraction(1, 3), 0.5), it.repeat(it.repeat)]\n"
        "    made += [it.repeat('a', 6), it.repeat('a', 2), it.cycle('abc'), it.cycle('abcdefg'), it.cycle([])]\n"
        "    made += [it.chain('a', 'bcdef', [7]), it.chain('a'), it.starmap(pow, [(n, 2) for n in range(9)])]\n"
        "    made += [it.filterfalse(None, [0, 1, ''] * 5), it.compress(it.count(), it.cycle([1, 0, 0]))]\n"
        "    return [[one, [*it.islice(one, 4)]][0] for one in made] + [it.chain('ab', 'c'), it.cycle('ab')]\n"
        "begun = iterators()",
        "[[*it.islice(one, 12)] for one in begun] == [[*it.islice(one, 12)] for one in iterators()]",
    ),
    (
        "def typed(x: int, y: 'Later' = 1) -> Pair: pass\nclass Typed:\n    size: int\n    def m(self, n: Pair): pass",
        "typed.__annotations__ == {'x': int, 'y': 'Later', 'return': Pair} and Typed.__annotations__ == {'size': int}"
        " and Typed.m.__annotations__ == {'n': Pair} and Pair.__annotations__ == {'x': int, 'y': int}"
        " and Entry.__annotations__ == {'key': str}",
    ),
    ("import inspect\ndef shown(): return 'source'", "\"return 'source'\" in inspect.getsource(shown)"),
]
if sys.version_info >= (3, 14):
    CASES += [
        (
            "def early(x: Late): pass\n@dataclasses.dataclass\nclass Node:\n    next: Node | Late | None = None",
            "[exec('Late = int', globals()), typing.get_type_hints(early)][1] == {'x': int}"
            " and Node(Node()).next == Node() and typing.get_type_hints(Node) == {'next': Node | int | None}",
        ),
    ]

FILES = r"""
import os
os.makedirs('deep/' + 'd' * 200 + '/empty')
for name in ('plain', 'é\n😀 ', os.fsdecode(b'\xff\xfe'), 'deep/' + 'f' * 255, '/tmp/t', '/dev/shm/s', '/var/cache/c'):
    with open(name, 'wb') as file: file.write(os.urandom(300_000 if name == 'plain' else 7))
with open('holes', 'wb') as file: file.seek(2**33); file.write(b'middle'); file.truncate(2**34)
with open('hollow', 'wb') as file: file.truncate(2**20)
os.link('plain', 'deep/twin'); os.symlink('/etc/passwd', 'outside'); os.symlink('nowhere', 'broken'); os.mkfifo('pipe')
os.utime('plain', ns=(0, 1_234_567_891_234_567_891)); os.utime('/tmp/t', ns=(0, -1_500_000_000))
os.mkdir('locked'); open('locked/secret', 'w').write('secret'); os.chmod('locked/secret', 0); os.chmod('locked', 0)
os.chmod('plain', 0o751); os.chmod('deep', 0o500)
"""
INVENTORY = r"""
import hashlib, os, stat
for top in ('/home/user', '/tmp/t', '/dev/shm', '/var/cache/c'):
    inside = [os.path.join(folder, name) for folder, folders, names in os.walk(top) for name in folders + names]
    for path in sorted([top, *inside]):
        status = os.lstat(path)
        content = os.readlink(path) if os.path.islink(path) else ''
        if stat.S_ISREG(status.st_mode):
            with open(path, 'rb') as file:
                file.seek(2**33 if status.st_size > 2**33 else 0)
                content = hashlib.sha256(file.read(10**6)).hexdigest(), status.st_size, status.st_nlink
        print(ascii(path), status.st_mode, status.st_mtime_ns, content)
"""

UNCARRIED = """
import multiprocessing, socket
fine = 1
link, nested = socket.socket(), {'deep': [open('/dev/zero')]}
reading, lazy, pipe = open('/etc/passwd'), (n for n in range(3)), multiprocessing.Pipe()
def uses_link(): return link
"""
NAMES = ["lazy", "link", "nested", "pipe"]


@pytest.fixture
def carried_box(new_box):
    with new_box() as box:
        assert box.info().abilities.snapshots == "carried"
        yield box


def test_variables_come_back_as_they_were(box):
    for code, _ in CASES:
        stdout_of(box, code)
    # Twice, since what was rebuilt must be fit to be saved again.
    with box.fork()[0] as child, child.fork()[0] as grandchild:
        assert [check for _, check in CASES if grandchild.run(f"assert {check}").status != "ok"] == []
        assert grandchild.run("figure").results[0].png.startswith(b"\x89PNG")


def test_what_a_magic_defines_comes_back_and_stays_unlisted(box):
    stdout_of(box, "%pylab inline\nown = 1")
    with box.fork()[0] as child:
        assert stdout_of(child, "print(plot is plt.plot, sqrt(4), rcParams is plt.rcParams)") == "True 2.0 True"
        assert [variable.name for variable in child.variables()] == ["own"]


def test_a_future_import_still_holds(box):
    stdout_of(box, "from __future__ import annotations")
    with box.fork()[0] as child:
        assert stdout_of(child, "def f(x: Later): pass\nprint(f.__annotations__['x'])") == "Later"


def test_files_come_back_as_they_were(box):
    stdout_of(box, FILES)
    before = stdout_of(box, INVENTORY)
    with box.fork()[0] as child:
        assert stdout_of(child, INVENTORY) == stdout_of(box, INVENTORY) == before
        unlock = "os.chmod('locked', 0o700); os.chmod('locked/secret', 0o600); print(open('locked/secret').read())"
        assert stdout_of(child, unlock) == "secret"


@pytest.mark.process_only
def test_what_cannot_be_carried_is_named_and_only_a_copy_lacks_it(carried_box):
    box = carried_box
    stdout_of(box, UNCARRIED)
    with pytest.raises(VariablesNotCarried, match=r"`nested` \(it is or holds an open pipe or device\)"):
        box.fork()
    assert box.checkpoint().lost_variables == box.pause().lost_variables == NAMES
    run = box.run("fine = 2; next(lazy); 1 / 0", atomic=True)
    assert (run.rolled_back, run.state_lost, run.losses) == (True, False, [])
    assert stdout_of(box, "print(fine, next(lazy), reading.read(4))") == "1 0 user"
    with box.fork(accept_loss=True)[0] as child:
        assert child.info().lost_variables == NAMES
        assert [variable.name for variable in child.variables()] == ["fine", "reading", "uses_link"]


@pytest.mark.process_only
@pytest.mark.parametrize(
    "code",
    [
        "class Trap:\n    def __reduce__(self): return int, ('x',)\ntrap = Trap()",
        "import os, py_compile; open('gone.py', 'w').close(); py_compile.compile('gone.py', 'gone.pyc')\n"
        "os.remove('gone.py'); import gone as trap; os.remove('gone.pyc')",
    ],
)
def test_what_pickles_and_does_not_load_is_found_while_the_sandbox_still_has_it(carried_box, code):
    box = carried_box
    stdout_of(box, f"{code}\nafter = 1")
    with pytest.raises(VariablesNotCarried, match=r"`trap` \(it does not load again"):
        box.fork()
    assert box.pause().lost_variables == ["trap"]
    with box.fork(accept_loss=True)[0] as child:
        assert stdout_of(child, "print(after)") == "1"


@pytest.mark.process_only
def test_a_variable_that_no_longer_loads_refuses_a_resume_and_not_the_files(backend, tmp_path):
    only_in_trial = "1 / (__import__('socket').gethostname() == 'trial')"
    (config := tmp_path / "firecell.toml").write_text("capacity.frozen_for = 0")
    with (
        Gateway(tmp_path, f"--backend={backend}", "--pool=0", f"--config={config}") as gateway,
        gateway.sandbox() as box,
    ):
        stdout_of(box, f"class Trap:\n    def __reduce__(self): return eval, ({only_in_trial!r},)\ntrap = Trap()")
        box.files.write("note.txt", "kept")
        box.pause()
        with pytest.raises(SnapshotUnusable, match=r"`trap`.*ZeroDivisionError.*can still be exported"):
            box.resume()
        box.export(tmp_path / "home.tar")
        assert (box.info().state, b"kept" in (tmp_path / "home.tar").read_bytes()) == ("paused", True)


@pytest.mark.process_only
def test_saving_needs_neither_twice_the_memory_nor_room_on_the_disk(new_box):
    with new_box(limits={"memory_mb": 320, "disk_mb": 8}) as box:
        stdout_of(box, "import numpy as np, pandas as pd, pyarrow as pa")
        stdout_of(box, "times = pd.DataFrame({'t': np.arange(2**23).view('M8[ns]')}, copy=False)")
        stdout_of(box, "every_other = np.ones(2**23)[::2]")
        stdout_of(box, "text = pd.Series(pa.repeat(pa.scalar('x' * 1000, pa.large_string()), 80_000), dtype='str')")
        assert box.run("open('full', 'wb', 0).write(bytes(2**24)); open('more', 'wb', 0).write(b'x')").error
        with new_box(checkpoint=box.checkpoint()) as copy:
            run = copy.run(
                "import os; print(len(times), every_other.sum(), len(text[79_999]), os.path.getsize('full'))"
            )
        assert (run.stdout, run.state_lost) == (f"{2**23} {2.0**22} 1000 {2**23}\n", False)


@pytest.mark.process_only
def test_a_process_that_the_user_stopped_stays_stopped(carried_box):
    box = carried_box
    stdout_of(box, "import os, psutil; pids = [os.spawnlp(os.P_NOWAIT, 'sleep', 'sleep', '99') for _ in 'ab']")
    look = "print(*(psutil.Process(pid).status() for pid in pids))"
    stdout_of(box, "os.kill(pids[0], 19)")
    wait_for(lambda: stdout_of(box, look) == "stopped sleeping")
    assert box.run("1", atomic=True).status == "ok"
    wait_for(lambda: stdout_of(box, look) == "stopped sleeping")


def test_a_module_that_writes_or_deletes_files_as_it_loads_costs_none(box):
    module = (
        "import glob, os; log = open('log', 'w'); open('/tmp/own', 'w').close(); [*map(os.remove, glob.glob('*.t'))]"
    )
    box.files.write("eager.py", module)
    paths = ["log", "/tmp/own", "later.t"]
    stdout_of(box, f"import eager, pathlib\nfor path in {paths}: pathlib.Path(path).write_text(path)")
    with box.fork(accept_loss=True)[0] as child:
        run = child.run(f"print([pathlib.Path(path).read_text() for path in {paths}])")
    assert (run.stdout, run.files) == (f"{paths}\n", [])


def test_a_death_that_no_cell_has_reported_is_not_hidden_by_a_checkpoint_or_a_fork(gateway):
    with gateway.sandbox() as box:
        box.run("import os; x = 1; os.system('(until test -e now; do sleep 0.05; done; kill -9 $PPID) &')")
        box.files.write("now", "")
        wait_for(lambda: '"x"' not in gateway.http.get(f"/v1/sandboxes/{box.id}/variables").text)
        saved = box.checkpoint()
        assert saved.lost_variables == ["*"]
        for copy in (box.fork, lambda: gateway.sandbox(checkpoint=saved)):
            with pytest.raises(VariablesNotCarried, match="since the last cell"):
                copy()
        box.rollback(saved)
        assert box.run("1").losses == saved.losses
        box.checkpoints.delete(saved)
        saved = box.checkpoint()
        assert saved.losses == []
        box.checkpoints.delete(saved)


def test_a_kernel_that_stops_itself_only_after_a_snapshot_has_failed_is_continued():
    with Sandbox(backend="process") as box:
        box.run("""
import os, threading, time
threading.Thread(target=time.sleep, args=[600]).start()
refused = (n for n in [1])
os.kill = lambda *arguments, kill=os.kill: time.sleep(0.3) or kill(*arguments)
""")
        assert box.checkpoint().lost_variables == ["refused"]
        assert box.run("next(refused)", timeout=10).status == "ok"
