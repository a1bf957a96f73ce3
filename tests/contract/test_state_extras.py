"""What a fork has besides plain variables. Each probe must give what it gives in a sandbox that was left alone."""

import pytest

from firecell import VariablesNotCarried
from support import stdout_of

pytestmark = [pytest.mark.on_newest_python, pytest.mark.process_only]

PRELUDE = """
import contextlib, csv, functools, io, os, re, sys, numpy as np, pandas as pd
def raised(call, *arguments):
    try: return call(*arguments)
    except Exception as error: return f'{type(error).__name__}: {error}'
def write(path, text):
    os.makedirs(os.path.dirname(path) or '.', exist_ok=True)
    with open(path, 'w') as file: file.write(text)
"""

# Each is a cell, and a cell that shows its effect.
PATCHES = [
    ("import math; math.tau = 6; math.extra = [1]; alias = math.extra", "math.tau, math.extra is alias"),
    ("del math.gamma", "hasattr(math, 'gamma')"),
    ("import json; dumps = json.dumps\njson.dumps = functools.wraps(dumps)(lambda *a, **k: dumps(*a, **k) + ' ')", "json.dumps(1)"),
    ("import time; real = time.ctime; time.ctime = lambda: real(86400 * 400)", "time.ctime()"),
    ("import textwrap; textwrap.dedent = functools.cache(textwrap.dedent)", "textwrap.dedent.cache_parameters()"),
    ("pd.DataFrame.double = lambda self: self * 2", "pd.DataFrame([1]).double().iloc[0, 0]"),
    ("import string, stat\nfor one in (string, stat): one.marked = one.__name__", "string.marked, stat.marked"),
    ("for key, value in {'digits': 'abc'}.items(): setattr(string, key.lower(), value)", "string.digits"),
    ("def mark(kind): kind.label = 'set'\nimport fractions; mark(fractions.Fraction)", "fractions.Fraction(1).label"),
    ("def later():\n    import colorsys as own\n    own.ONE_THIRD = 0.3\nlater()", "sys.modules['colorsys'].ONE_THIRD"),
    ("%%capture\nmath.captured = 1", "math.captured"),
    ("write('setup.py', 'import cmath; cmath.ran = 1')\n%run setup.py", "cmath.ran"),
    ("from unittest import mock; mock.patch('getpass.getuser', lambda: 'me').start(); import getpass", "getpass.getuser()"),
    ("import builtins; builtins.everywhere = 5", "eval('everywhere', {})"),
    ("import html.entities; html.entities.name2codepoint['own'] = 1", "html.entities.name2codepoint['own']"),
    ("from urllib.parse import uses_netloc; uses_netloc.append('s3')", "uses_netloc is sys.modules['urllib.parse'].uses_netloc, uses_netloc[-1]"),
    ("import PIL.Image; PIL.Image.MAX_IMAGE_PIXELS = None; sys.argv = ['a']", "PIL.Image.MAX_IMAGE_PIXELS, sys.argv"),
    ("np.mean.note = 'n'; json.loads.calls = 2", "np.mean.note, json.loads.calls"),
    ("@pd.api.extensions.register_series_accessor('geo')\nclass Geo:\n    def __init__(self, s): self.n = len(s)", "pd.Series([1]).geo.n"),
    ("from tqdm import tqdm; tqdm.pandas(disable=True)", "pd.Series([1]).progress_apply(str).tolist()"),
    ("import collections.abc\nclass Row: pass\ncollections.abc.Sequence.register(Row);", "isinstance(Row(), collections.abc.Sequence)"),
    ("import copy, copyreg; copyreg.pickle(Geo, lambda one: (int, ()))", "copy.copy(Geo([]))"),
    ("import pkgutil\n@pkgutil.iter_importer_modules.register(Row)\ndef _(one, prefix=''): return 'row'", "pkgutil.iter_importer_modules(Row())"),
    ("space = {}; exec('n = 1\\ndef get(): return n', space); everything = globals()", "space['n'] = 2; space['get'](), everything is globals()"),
]  # fmt: skip

SETTINGS = [
    ("import decimal; context = decimal.getcontext(); context.prec = 4", "decimal.Decimal(1) / 3, context is decimal.getcontext()"),
    ("import logging; logging.basicConfig(level=logging.INFO, stream=sys.stdout, format='%(levelname)s %(message)s')", "logging.info('shown')"),
    (
        "log = logging.getLogger('own'); log.propagate = False; handler = logging.FileHandler('own.log')\n"
        "handler.setFormatter(logging.Formatter('<%(message)s>')); log.addHandler(handler); log.info('one')\n"
        "log.addFilter(lambda record: record.msg != 'no'); logging.addLevelName(25, 'NOTE')",
        "log.info('no'); log.info('two'); log.handlers == [handler], open('own.log').read(), logging.getLevelName(25)",
    ),
    ("import warnings; warnings.filterwarnings('error', 'own')", "raised(warnings.warn, 'own')"),
    ("warnings.showwarning = lambda message, *_: print('seen', message)", "warnings.warn('other')"),
    ("import locale; locale.setlocale(locale.LC_COLLATE, 'C.UTF-8');", "locale.setlocale(locale.LC_COLLATE)"),
    ("csv.register_dialect('own', delimiter='|'); csv.field_size_limit(999);", "[*csv.reader(['a|b'], 'own')], csv.field_size_limit()"),
    ("import socket; socket.setdefaulttimeout(7)", "socket.getdefaulttimeout()"),
    ("import sqlite3; sqlite3.register_adapter(np.int64, int)", "sqlite3.connect(':memory:').execute('select ?', [np.int64(1)]).fetchall()"),
    ("import codecs; codecs.register_error('own', lambda error: ('?!', error.end))", "'é'.encode('ascii', 'own')"),
    ("codecs.register(lambda name: codecs.lookup('utf-8') if name == 'own' else None)", "'é'.encode('own')"),
    ("import mimetypes; mimetypes.add_type('text/own', '.own')", "mimetypes.guess_type('a.own'), mimetypes.guess_type('a.png')"),
    ("import signal; signal.signal(signal.SIGUSR1, lambda *_: print('signal'));", "signal.raise_signal(signal.SIGUSR1)"),
    ("import gc; gc.disable(); gc.set_threshold(123); sys.set_int_max_str_digits(0)", "gc.isenabled(), gc.get_threshold()[0], sys.get_int_max_str_digits()"),
    ("sys.unraisablehook = print; sys.setswitchinterval(0.5)", "sys.unraisablehook, sys.getswitchinterval()"),
    ("import calendar; calendar.setfirstweekday(6)", "calendar.firstweekday()"),
    ("import multiprocessing; multiprocessing.set_start_method('spawn')", "multiprocessing.get_start_method()"),
    ("import contextvars; who = contextvars.ContextVar('who', default=0); who.set(1); token = who.set(2)", "who.get(), who.reset(token), who.get()"),
    ("import atexit\n@atexit.register\ndef bye(): pass", "count = atexit._ncallbacks; class_ = type('Spy', (), {'__eq__': lambda _, one: one is bye and print('registered')}); atexit.unregister(class_())"),
]  # fmt: skip

SHELL = [
    ("%load_ext autoreload\n%autoreload 1", "%aimport"),
    ("from IPython.core.magic import *\n@register_line_magic\ndef shout(line): return line.upper()", "%shout a"),
    (
        "@magics_class\nclass Own(Magics):\n    n = 0\n    @cell_magic\n    def count(self, line, cell):\n"
        "        self.n += 1; return self.n\nget_ipython().register_magics(Own); get_ipython().run_cell_magic('count', '', 'x')",
        "%%count\nx",
    ),
    ("%alias say echo said\n%alias_magic loud shout", "%say\n%loud b"),
    ("%precision 3\n%xmode Minimal", "print(get_ipython().InteractiveTB.mode); 1 / 3"),
    ("%config InlineBackend.figure_format = 'svg'", "import matplotlib.pyplot as plt; plt.plot([1]);"),
    ("get_ipython().display_formatter.formatters['text/html'].for_type(complex, lambda z: '<b>z</b>');", "1j"),
    ("ran = set(); get_ipython().events.register('pre_run_cell', lambda info: ran.add(info.raw_cell))", "'#here' in str(ran) #here"),
    ("get_ipython().input_transformers_post.append(lambda lines: [one.replace('§', '7') for one in lines])", "§"),
    ("from IPython.core.interactiveshell import InteractiveShell; InteractiveShell.ast_node_interactivity = 'last_expr_or_assign'", "assigned = 3"),
    ("pd.Series([41])", "[one for one in Out.values() if isinstance(one, pd.Series)][0].tolist()"),
]  # fmt: skip

OBJECTS = [
    ("m = re.search(r'(?P<n>\\d+)', 'a 12 3'); all_ = [*re.finditer(r'(?<= )\\d*?\\b', 'a 12 3')]", "m['n'], m.span(), m.pos, all_"),
    ("with pd.ExcelWriter('a.xlsx') as excel: pd.DataFrame([1]).to_excel(excel)", "excel.engine, [*excel.sheets]"),
    ("import openpyxl; book = openpyxl.load_workbook('a.xlsx'); sheet = book.active", "sheet['B2'].value, sheet.column_dimensions['Z'].width, book.save('b.xlsx')"),
    ("with open('a.csv', 'w', newline='') as f: writer = csv.writer(f, delimiter=';'); writer.writerows([n, 'é'] for n in range(3000))", "writer.dialect.delimiter, raised(writer.writerow, [1])"),
    ("with open('a.csv') as f: finished = csv.DictReader(f); rows = len([*finished])", "finished.line_num, finished.fieldnames"),
    ("reader = csv.reader(open('a.csv', newline='')); [next(reader) for _ in range(1500)];", "next(reader), reader.line_num"),
    ("text, binary = open('a.csv'), open('a.csv', 'rb'); text.readline(); binary.read(3);", "text.readline(), binary.read(3), text.mode, text.name"),
    ("out = open('out', 'w', newline='\\r\\n'); out.write('a\\n'); more = open('more', 'a'); more.write('x');", "out.write('b\\n'), out.close(), more.close(), open('out', 'rb').read(), open('more').read()"),
    ("import tempfile; nameless = tempfile.TemporaryFile(); nameless.write(b'abc');", "nameless.seek(1), nameless.read()"),
    ("done = (n for n in 'a'); [*done];", "next(done, 'empty')"),
    (
        "import bz2, gzip, lzma, tarfile, zipfile\nwith zipfile.ZipFile('a.zip', 'w') as zipped: zipped.write('a.csv')\n"
        "with tarfile.open('a.tgz', 'w:gz') as tar: tar.add('a.csv')\nwith gzip.open('a.gz', 'wt') as gz_text: pass\n"
        "with gzip.open('a.gz') as gz, bz2.open('a.bz2', 'w') as bz, lzma.open('a.xz', 'w') as xz, io.StringIO() as s: pass\n"
        "archive = zipfile.ZipFile('a.zip')\nwith archive.open('a.csv') as member: pass",
        "zipped.namelist(), [one.closed for one in (tar, gz, gz_text, bz, xz, s, member)], archive.read('a.csv')[:3]",
    ),
    ("import queue, threading; thread = threading.Thread(target=int, name='t'); thread.start(); thread.join(); unstarted = threading.Thread(target=print, args=['ran'])", "thread.join(), thread.name, thread.is_alive(), unstarted.start(), unstarted.join()"),
    ("lock, again, event, jobs = threading.Lock(), threading.RLock(), threading.Event(), queue.Queue(); event.set(); jobs.put(1); local = threading.local(); local.n = 1", "lock.acquire(), again.acquire(), event.wait(), jobs.get(), local.n"),
    ("from concurrent.futures import *\nwith ThreadPoolExecutor() as pool: futures = [pool.submit(int, one) for one in '1x']\nidle = ThreadPoolExecutor(1); idle.submit(int).result();", "futures[0].result(), futures[1].exception(), raised(pool.submit, int), idle.submit(int).result()"),
    ("import multiprocessing.pool\nwith multiprocessing.pool.ThreadPool(1) as workers: result = workers.apply_async(int); result.wait()", "result.get(), raised(workers.apply, int)"),
    ("import subprocess; child = subprocess.Popen('echo a; exit 3', shell=True, stdout=-1, text=True); child.stdout.read(); child.wait();", "child.poll(), child.args, child.stdout.read()"),
    ("import asyncio; task = asyncio.create_task(asyncio.sleep(0, 5)); await task;", "task.result(), await task"),
    ("mapped = np.memmap('mapped', 'i1', 'w+', shape=4); tail = mapped[2:]; mapped[0] = 1", "tail[0] = 2; mapped.flush(); open('mapped', 'rb').read()"),
    ("import traceback\ntry:\n    try: 1 / 0\n    except Exception as e: raise KeyError('k') from e\nexcept KeyError as e: error = e", "error.__cause__, [(one.lineno, one.line) for one in traceback.extract_tb(error.__traceback__)]"),
    ("import types; table = {}; keys, proxy = table.keys(), types.MappingProxyType(table)", "table['a'] = 1; keys, proxy"),
    ("import weakref\nclass Node: pass\nnode = Node(); link, links = weakref.ref(node), weakref.WeakValueDictionary(a=node)", "link() is links['a'] is node"),
    ("missing, names = [None, np.nan], {np.nan: 'none'}", "np.nan in missing, names[np.nan]"),
    ("@functools.singledispatch\ndef show(one): return 'any'\n@show.register\ndef _(one: int): return 'int'", "show(1), show('')"),
    (
        "calls = []\n@functools.cache\ndef slow(n): calls.append(n); return [n]\n@functools.lru_cache(2, typed=True)\n"
        "def few(n, k=0): calls.append(n)\nfirst = slow(1); slow(1); few(1); few(2, k=1); few(3); few(2, k=1)",
        "slow(1) is first, few(4), few(2, k=1), few(3), calls, slow.cache_info(), few.cache_info()",
    ),
    (
        "class Noting(type):\n    known = []\n    def __init__(kind, *_): kind.known.append(kind.__name__)\n"
        "class Noted(metaclass=Noting): pass\nimport typing; Id = typing.NewType('Id', int)",
        "Noting.known, Id(1)",
    ),
    ("from tqdm.auto import tqdm as bars\nwith bars(total=2) as bar: bar.update(2)", "bar.n"),
    ("import matplotlib.pyplot as plt; figure, axes = plt.subplots(); axes.hist([1, 2, 2], 2); axes.bar(['a'], [1]);", "figure"),
]  # fmt: skip

DATABASES = [
    ("import duckdb; duckdb.sql('create table t as select 42 n')", "duckdb.sql('from t').fetchall()"),
    (
        "con = duckdb.connect(); frame = pd.DataFrame({'a': [1, 2]}); con.register('registered', frame)\n"
        "con.create_function('twice', lambda n: 2 * n, ['INT'], 'INT'); con.execute('''\n"
        "create type mood as enum ('a', 'b'); create schema s; create sequence q start 5;\n"
        "create table s.t (i int primary key default nextval('q'), m mood); insert into s.t (m) values ('b');\n"
        "create table s.u (i int references s.t (i)); insert into s.u values (5);\n"
        "create view v as from s.t; create macro inc(x) as x + 1; create temp macro more(x, y := 2) as x + y;\n"
        "create temp table scratch as select 7::hugeint h; create temp view tv as from scratch; set variable z = 'é';\n"
        "set default_null_order = 'nulls_first'; attach ':memory:' as other; create table other.o as select 1''')\n"
        "cursor = con.cursor(); relation = con.sql('select * from frame, v').filter('a > 1')",
        "con.sql('''select nextval('q'), inc(1), more(1), twice(2), getvariable('z'), current_setting('default_null_order'),"
        " * from v, s.u, tv, other.o, registered''').fetchall(), raised(con.execute, 'insert into s.t values (5, null)')",
    ),
    ("pending = duckdb.connect().execute('set enable_progress_bar = false; from range(3)'); pending.fetchone();", "pending.fetchall()"),
    ("on_file = duckdb.connect('a.duckdb'); on_file.sql('create table f as select 1')", "on_file.sql('insert into f values (2)'); on_file.close(); duckdb.connect('a.duckdb').sql('from f').fetchall()"),
    ("with duckdb.connect() as closed: pass", "raised(closed.execute, 'select 1'), relation.fetchall(), cursor.sql('create table seen (n int)'), con.sql('from seen').fetchall()"),
    (
        "import sqlite3; db = sqlite3.connect(':memory:', detect_types=sqlite3.PARSE_DECLTYPES); db.row_factory = sqlite3.Row\n"
        "sqlite3.register_converter('loud', lambda text: text.upper()); db.executescript('''pragma foreign_keys = 1;\n"
        "create table t (n integer primary key, s loud); create temp table scratch as select 1 one''')\n"
        "added = db.execute(\"insert into t values (7, 'a'), (8, 'b')\"); db.commit()\n"
        "found = db.execute('select n from t'); row = found.fetchone()",
        "dict(row), [*map(dict, found)], added.lastrowid, added.rowcount, db.in_transaction,"
        " [*map(tuple, db.execute('select * from t, scratch, pragma_foreign_keys'))]",
    ),
    (
        "open_db = sqlite3.connect(':memory:'); open_db.execute('create table t (n)'); open_db.execute('insert into t values (1)')\n"
        "open_db.commit(); open_db.execute('insert into t (rowid, n) values (9, 2)'); open_db.execute('create index i on t (n)');",
        "[open_db.execute('select rowid, n from t').fetchall() for _ in 'ab' if _ == 'a' or not open_db.rollback()]",
    ),
    ("with sqlite3.connect('a.db') as stored: pd.DataFrame({'n': [1]}).to_sql('t', stored)", "pd.read_sql('select n from t', stored).n.tolist()"),
    ("ended = sqlite3.connect('a.db'); spent = ended.execute('select 1'); ended.close()", "raised(ended.execute, ''), raised(spent.fetchall)"),
]  # fmt: skip

LIBRARIES = [
    ("import seaborn as sns, matplotlib as mpl, matplotlib.pyplot as plt; sns.set_theme()", "mpl.colors.to_hex('b'), plt.rcParams['axes.facecolor']"),
    (
        "import shutil; from matplotlib.font_manager import fontManager\n"
        "shutil.copy(fontManager.findfont('cmr10'), 'own.ttf'); fontManager.addfont('own.ttf')",
        "[font.name for font in fontManager.ttflist if 'own.ttf' in font.fname], fontManager is mpl.font_manager.fontManager",
    ),
    ("mpl.colormaps.register(mpl.colors.ListedColormap(['red'], 'own'))", "plt.get_cmap('own')(0)"),
    ("plt.style.library['own'] = {'lines.linewidth': 9}", "plt.style.use('own'); plt.rcParams['lines.linewidth']"),
    ("%matplotlib agg\nplt.figure(7); plt.figure('named'); plt.figure(3); plt.figure(7); plt.plot([1]);", "plt.get_fignums(), plt.get_figlabels(), plt.gcf().number, len(plt.gca().lines), plt.get_backend()"),
    ("import sklearn; sklearn.set_config(transform_output='pandas')", "sklearn.get_config()"),
    ("import scipy.special; scipy.special.seterr(singular='raise');", "raised(scipy.special.gammaln, 0)"),
    ("import polars as pl; pl.Config.set_tbl_rows(2); pl.Config.set_float_precision(1);", "str(pl.DataFrame({'a': [0.123] * 5}))"),
    ("@pl.api.register_expr_namespace('own')\nclass Own:\n    def __init__(self, one): self.twice = one * 2", "pl.select(pl.lit(1).own.twice).item()"),
    (
        "import plotly.io as pio; pio.templates['own'] = {'layout': {'font': {'size': 31}}}\n"
        "pio.templates.default = 'own'; pio.renderers.default = 'json'",
        "import plotly.graph_objects as go; go.Figure().layout.template.layout.font.size, pio.renderers.default",
    ),
    (
        "import altair as alt; alt.data_transformers.disable_max_rows()\n"
        "@alt.theme.register('own', enable=True)\ndef theme(): return {'config': {'background': 'red'}}",
        "alt.data_transformers.options, alt.theme.active, alt.Chart(pd.DataFrame()).mark_bar().to_dict()['config']",
    ),
]  # fmt: skip

MODULE = """
import dataclasses, enum, functools, itertools, logging, math, threading, typing
print('imported', file=open('imports', 'a'))
COUNT, SEEN, NESTED, MISSING, T = 0, [], {'a': []}, object(), typing.TypeVar('T')
log, lock = logging.getLogger(__name__), threading.Lock()
class Colour(enum.Enum): RED = 1
@dataclasses.dataclass
class Config(typing.Generic[T]):
    size: int = 1
    made = []
config = Config()
def counted(function):
    calls = 0
    def wrapper():
        nonlocal calls; calls += 1
        return function(), calls
    return wrapper
@counted
def bump():
    global COUNT; COUNT += 1
    return COUNT
def remember(one=MISSING, into=[]):
    into.append(one is MISSING)
    return into
math.from_module = getattr(math, 'from_module', 0) * 0 + 1
"""
USING_MODULE = [
    (
        "from package import own; from package.own import SEEN, Config, bump\n"
        "bump(); SEEN.append(1); own.NESTED['a'].append(2); own.config.size = 3; Config.made.append(4); Config.extra = 5\n"
        "own.remember(); own.remember.note = 6; own.added = 7; del own.T; colour, kept = own.Colour.RED, Config(8)",
        "bump(), own.COUNT, SEEN is own.SEEN, SEEN, own.NESTED, own.config, Config.made, Config.extra, own.remember(),"
        " own.remember.note, own.added, hasattr(own, 'T'), colour is own.Colour.RED, kept == own.Config(8),"
        " own.math.from_module, open('imports').read()",
    ),
    (
        "import types; made = sys.modules['made'] = types.ModuleType('made'); exec('n = 1\\ndef get(): return n', vars(made))",
        "import made; made.n = 2; made.get()",
    ),
    (
        "import importlib.util as util; write('loose.py', 'n = 1\\ndef get(): return n')\n"
        "spec = util.spec_from_file_location('loose', 'loose.py'); loose = util.module_from_spec(spec); spec.loader.exec_module(loose)",
        "loose.n = 2; loose.get()",
    ),
]  # fmt: skip


def shown(box, code):
    run = box.run(code)
    return run.error, run.stdout, [(one.text, sorted(one.mime), one.chart) for one in run.results]


def check(new_box, cases, generations=1):
    with new_box() as alone, new_box() as box:
        for code in (PRELUDE, *(code for code, _ in cases)):
            stdout_of(alone, code), stdout_of(box, code)
        copies = [box]
        try:
            for _ in range(generations):
                copies += copies[-1].fork()
            right = {probe: shown(alone, probe) for _, probe in cases}
            assert {probe: error for probe, (error, *_) in right.items() if error} == {}
            for copy in (copies[-1], box):
                got = {probe: shown(copy, probe) for probe in right}
                assert not [(probe, got[probe], right[probe]) for probe in right if got[probe] != right[probe]]
        finally:
            for copy in copies[1:]:
                copy.close()


@pytest.mark.parametrize(
    "cases", [PATCHES, SETTINGS, SHELL, OBJECTS, DATABASES], ids=["patches", "settings", "shell", "objects", "databases"]
)
def test_a_fork_of_a_fork_is_as_its_original(new_box, cases):
    check(new_box, cases, generations=2)


def test_a_fork_has_the_settings_of_the_libraries_for_analysis(new_box):
    check(new_box, LIBRARIES)


def test_own_modules_are_copied_whatever_has_become_of_their_source(new_box):
    source = (f"write('package/own.py', {MODULE!r})", "1")
    check(new_box, [source, *USING_MODULE, ("write('package/own.py', 'broken(')", "1")], generations=2)


def test_own_modules_that_cannot_be_copied_are_imported_again_and_get_their_data(new_box):
    source = MODULE + "import ssl; context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)"
    client = ("from package.own import context", "context is own.context, context.check_hostname")
    check(new_box, [(f"write('package/own.py', {source!r})", "1"), *USING_MODULE, client], generations=2)


LOST = """
import asyncio, duckdb, ipywidgets, math, signal, sqlite3, threading
math.hook = (n for n in 'a')
write('own.py', 'fine = 1'); import own; own.lazy = (n for n in 'a')
async def poll(): await asyncio.sleep(99)
asyncio.create_task(poll())
threading.Thread(target=threading.Event().wait, name='worker', daemon=True).start()
ipywidgets.Button().on_click(lambda _: 1)
duckdb.sql('begin')
custom = sqlite3.connect(':memory:'); custom.create_function('twice', 1, lambda n: 2 * n)
writing = sqlite3.connect('a.db'); writing.execute('create table t (n)'); writing.execute('insert into t values (1)')
"""


def test_what_cannot_be_carried_is_named_and_the_rest_is_carried(new_box):
    with new_box() as box:
        stdout_of(box, PRELUDE + LOST)
        with pytest.raises(VariablesNotCarried, match=r"math\.hook"):
            box.fork()
        with box.fork(accept_loss=True)[0] as child:
            run = child.run("print(own.fine, hasattr(own, 'lazy'), hasattr(math, 'hook'))")
        assert run.stdout == "1 False False\n"
        named = ["`math.hook`", "`own.lazy`", "task `poll`", "thread `worker`", "Button", "default connection", "twice", "`writing`"]
        assert [sum(name in loss for loss in run.losses) for name in named] == [1] * len(run.losses)
