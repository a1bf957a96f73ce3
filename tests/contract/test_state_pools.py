"""Thread and process pools work after a frozen fork of the kernel takes its place, and what is gone is named."""

import pytest

from support import stdout_of

pytestmark = [pytest.mark.process_only, pytest.mark.on_newest_python]

# No generator is serialized, so only a fork brings this one back.
PRELUDE = """
import asyncio, concurrent.futures as futures, multiprocessing, os, pathlib, queue, subprocess, threading, time
witness = (n for n in range(99))
def count_threads(): return len(os.listdir('/proc/self/task'))
def count_pipes(): return sum(one.is_fifo() for one in pathlib.Path('/proc/self/fd').iterdir())
def error_of(call, *arguments):
    try: call(*arguments)
    except Exception as error: return type(error).__name__
def start(name, work, *arguments): threading.Thread(target=work, args=arguments, name=name, daemon=True).start()
"""
# New threads are given the stacks of the dead ones, which a pool that still knew those would then wait for.
REUSE_STACKS = "for _ in range(12): start('new', time.sleep, 0.3)"
SETTLE = "[thread.join() for thread in threading.enumerate() if thread.name == 'new'];"


@pytest.fixture
def box(new_box):
    with new_box() as box:
        stdout_of(box, PRELUDE)
        yield box


def undo(box, code=""):
    """Fail an atomic cell, and return what that lost."""
    failed = box.run(f"{code}\n1 / 0", atomic=True, timeout=60)
    assert (failed.error.name, failed.rolled_back) == ("ZeroDivisionError", True)
    after = box.run("next(witness)")
    assert after.error is None, after.losses or failed.losses
    return sorted({*failed.losses, *after.losses})


def printed(box, code):
    run = box.run(code, timeout=60)
    assert (run.error, run.stderr) == (None, ""), code
    return run.stdout.strip()


NATIVE = """
import duckdb, numpy as np, pandas as pd, polars as pl, pyarrow.csv, scipy.fft, scipy.linalg, scipy.optimize, warnings
from sklearn.cluster import KMeans
warnings.simplefilter('ignore', scipy.optimize.OptimizeWarning)
square, frame = np.random.default_rng(0).random((300, 300)), pd.DataFrame({'n': range(50_000)})
frame.to_parquet('n.parquet', row_group_size=1000); frame.to_csv('n.csv')
duckdb.sql('create table numbers as select * from range(300000) t(n)')
def use_pools():
    print(round((square @ square).sum()), round(scipy.linalg.lu(square)[2].sum()))
    print(round(abs(scipy.fft.fft(square, workers=2)).sum()))
    print(scipy.optimize.linprog([1], bounds=(1.5, 9), integrality=1, options={'threads': 2}).fun)
    print(round(KMeans(3, random_state=0).fit(square.reshape(-1, 30)).inertia_))
    print(pd.read_parquet('n.parquet').n.sum(), len(pyarrow.csv.read_csv('n.csv')))
    print(duckdb.sql("select sum(n), current_setting('threads') from numbers").fetchall())
"""


def test_native_pools_work_after_a_rollback(box):
    stdout_of(box, NATIVE)
    answers = printed(box, "use_pools()")

    for _ in range(2):
        assert undo(box, "use_pools()") == []
        assert printed(box, f"{REUSE_STACKS}\nuse_pools()\n{SETTLE}") == answers

    # Polars starts its pools on first use, so it was no obstacle while it was only imported.
    assert printed(box, "print(pl.LazyFrame({'n': [1, 2]}).sum().collect().item())") == "3"


def test_duckdb_keeps_its_threads_its_transaction_and_its_pending_rows(box):
    stdout_of(
        box,
        "import duckdb\n"
        "without = count_threads()\n"
        "held = {'cursor': duckdb.connect(config={'threads': 3}).cursor()}\n"
        "rows = held['cursor'].execute('begin; create table t as from range(300000); from t')\n"
        "rows.fetchone()\n"
        "with_duckdb = count_threads()",
    )

    assert box.run("print(count_threads() - with_duckdb)", atomic=True).stdout == "0\n"
    assert undo(box, "rows.fetchall(); rows.execute('commit')") == []

    assert printed(box, "print(count_threads() - with_duckdb, len(rows.fetchall()))") == "0 299999"
    assert printed(box, "print(rows.execute('rollback; show tables').fetchall())") == "[]"
    closing = f"{REUSE_STACKS}\nrows.execute('set threads = 2').close()\n{SETTLE}time.sleep(0.1)"
    assert printed(box, f"{closing}\nprint(count_threads() - without)") == "0"


@pytest.mark.parametrize(
    ("code", "use"),
    [
        ("import polars as pl; use = lambda: pl.LazyFrame({'n': [1, 2]}).sum().collect().item(); use()", "use()"),
        (
            "import duckdb; duckdb.sql('set threads = 3; set lock_configuration = true')",
            "duckdb.execute('select 3').fetchone()[0]",
        ),
        (
            "import ctypes; libc = ctypes.CDLL(None)\n"
            "libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, libc.pause, None); del libc",
            "3",
        ),
        ("import _thread; _thread.start_new_thread(time.sleep, (99,))", "3"),
        ("(lambda full: full.put(bytes(10**6)) or vars(os).update(full=full))(multiprocessing.Queue())", "3"),
        ("import zmq; zmq.Context.instance().socket(zmq.PAIR).close()", "3"),
    ],
    ids=["polars", "locked-duckdb", "unknown", "unnamed", "full-queue", "zeromq"],
)
def test_a_kernel_with_threads_that_cannot_be_restarted_is_serialized_instead(box, code, use):
    stdout_of(box, f"{code}\nbefore = count_threads()")
    assert box.run("print(count_threads() >= before)", atomic=True, accept_loss=True).stdout == "True\n"

    failed = box.run("1 / 0", atomic=True, accept_loss=True)
    after = box.run(f"print({use}, 'witness' in globals())", timeout=60)

    assert (failed.rolled_back, after.error, after.stdout) == (True, None, "3 False\n")
    assert any("`witness`" in loss for loss in (*failed.losses, *after.losses))


IDLE = """
import anyio, gc, joblib, multiprocessing.pool, multiprocessing.shared_memory, numpy, psutil, tqdm, warnings
warnings.simplefilter('error', UserWarning)
threads, thread_pool = futures.ThreadPoolExecutor(2), multiprocessing.pool.ThreadPool(2)
messages = multiprocessing.Queue()
parallel, kernel = joblib.Parallel(2).__enter__(), psutil.Process()
memory = multiprocessing.shared_memory.SharedMemory(create=True, size=1)
def count_held(): gc.collect(); return count_pipes(), len(os.listdir('/dev/shm'))
unstarted = threading.Thread(target=time.sleep, args=(0.1,))
async def use_pools():
    print(list(threads.map(abs, [-1, -2, -3])), thread_pool.map(abs, [-4]))
    print(await asyncio.to_thread(abs, -5), await anyio.to_thread.run_sync(abs, -6))
    print(joblib.Parallel(2)(joblib.delayed(abs)(n) for n in (-7, -8)))
    print(parallel([joblib.delayed(len)(numpy.ones(10**6))]), kernel.pid == os.getpid())
    messages.put(9); print(messages.get())
    with tqdm.tqdm(file=open(os.devnull, 'w')): print(tqdm.tqdm.monitor.is_alive())
    get_ipython().run_cell_magic('bash', '', 'echo 10')
"""


def test_idle_pools_work_after_a_rollback_and_are_no_loss(box):
    stdout_of(box, IDLE)
    answers = printed(box, "await use_pools(); print(count_held())")

    assert undo(box) == []

    assert printed(box, "await use_pools(); print(count_held())") == answers
    # A resource tracker complains on stderr of what it does not know.
    assert printed(box, "memory.unlink(); parallel.__exit__(*[None] * 3); time.sleep(0.2)") == ""
    assert printed(box, "unstarted.start(); print(unstarted.is_alive()); unstarted.join()") == "True"


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_process_pools_get_new_workers_and_killed_processes_say_so(box, method):
    stdout_of(
        box,
        f"context = multiprocessing.get_context('{method}')\n"
        "pool, executor, jobs = context.Pool(1), futures.ProcessPoolExecutor(1, context), context.Queue()\n"
        "def use_pools(): print(pool.map(abs, [-1]), executor.submit(abs, -2).result())\n"
        "use_pools(); pipes = count_pipes()\n"
        "results = pool.apply_async(time.sleep, (99,)), pool.imap(abs, [1]), executor.submit(time.sleep, 99)\n"
        "reader = context.Process(target=jobs.get, name='reader'); reader.start()\n"
        "while not jobs._rlock._semlock._is_zero(): time.sleep(0.01)\n"
        "running, ended = subprocess.Popen(['sleep', '99']), subprocess.Popen('exit 3', shell=True)\n"
        "os.waitid(os.P_PID, ended.pid, os.WEXITED | os.WNOWAIT)\n"
        "awaited = await asyncio.create_subprocess_exec('sleep', '98')",
    )

    losses = undo(box)

    assert {"the unfinished work of a `Pool`", "the unfinished work of a process pool"} <= set(losses)
    assert method == "fork" or "the process `reader`" in losses
    failures = "print(*map(error_of, [results[0].get, results[1].next, results[2].result]))"
    assert printed(box, failures).split() == ["BrokenExecutor"] * 3
    assert printed(box, "reader.join(); print(reader.exitcode, running.wait(), ended.wait())") == "-9 -9 3"
    assert box.run("print(await awaited.wait() != 0)", timeout=60).stdout == "True\n"
    assert printed(box, "jobs.put(1); print(jobs.get())") == "1"
    assert box.run("reader.close(); use_pools(); print(count_pipes() - pipes)", timeout=60).stdout == "[1] 2\n0\n"
    assert box.run("pool.close(); pool.join(); executor.shutdown()", timeout=60).error is None


BUSY = """
lock, reentrant, mine, jobs = threading.Lock(), threading.RLock(), threading.Lock(), queue.Queue()
mine.acquire()
def hold():
    with lock, reentrant: time.sleep(99)
def spin():
    while True:
        with jobs.mutex: sum(range(999))
pipe = subprocess.Popen(['sleep', '99'], stdout=subprocess.PIPE).stdout
loop, executor = asyncio.new_event_loop(), futures.ThreadPoolExecutor(1, 'executor')
work = [executor.submit(time.sleep, 99) for _ in range(2)]
start('holder', hold); start('consumer', jobs.get)
start('reader', lambda: pipe.read()); start('loop', loop.run_forever)
import socket, socketserver
server = socketserver.TCPServer(('127.0.0.1', 0), socketserver.BaseRequestHandler)
start('server', server.serve_forever, 0.01)
served = asyncio.run_coroutine_threadsafe(asyncio.start_server(print, '127.0.0.1', 0), loop).result()
addresses = server.server_address, served.sockets[0].getsockname()
time.sleep(0.2)
start('spinner', spin)
"""


def test_threads_that_a_rollback_ends_are_named_and_leave_nothing_locked(box):
    stdout_of(box, BUSY)

    losses = undo(box)

    names = ["consumer", "executor_0", "holder", "loop", "reader", "server", "spinner"]
    assert [loss for loss in losses if "thread" in loss] == [f"the thread `{name}`" for name in names]
    assert printed(box, "print(lock.locked(), reentrant.acquire(False), mine.locked())") == "False True True"
    assert printed(box, "threading.Timer(0.1, jobs.put, [1]).start(); print(jobs.get()); pipe.close()") == "1"
    assert printed(box, "print(*(error_of(one.result) for one in work))") == "BrokenExecutor BrokenExecutor"
    assert printed(box, "print(executor.submit(abs, -1).result())") == "1"
    assert printed(box, "print(error_of(loop.call_soon_threadsafe, print))") == "RuntimeError"
    refusals = "server.shutdown(); print(*(error_of(socket.create_connection, one) for one in addresses))"
    assert printed(box, refusals) == "ConnectionRefusedError ConnectionRefusedError"
    again = "start('server', server.serve_forever)\nwhile error_of(socket.create_connection, addresses[0]): pass"
    assert printed(box, f"{again}\nprint(socket.create_connection(addresses[0]).recv(1))") == "b''"


@pytest.mark.parametrize(
    ("held", "use"),
    [("duckdb.connect()", "execute('select sum(range) from range(99999)')"), ("zlib.compressobj()", "compress(zeros)")],
    ids=["duckdb", "zlib"],
)
def test_a_thread_is_never_left_behind_in_a_call_that_holds_a_native_lock(box, held, use):
    work = f"def work():\n    while True:\n        held.{use}\n        time.sleep(0.0002)"
    stdout_of(box, f"import duckdb, zlib\nheld, zeros = {held}, bytes(10**5)\n{work}")
    for _ in range(4):
        stdout_of(box, "start('worker', work); time.sleep(0.02)")
        losses = box.run("1 / 0", atomic=True).losses
        assert "the thread `worker`" in losses
        # On a busy host no fork may find the thread between two calls, and the kernel is then serialized.
        if any("`held`" in loss for loss in losses):
            break
        assert box.run(f"held.{use};", timeout=10).error is None
