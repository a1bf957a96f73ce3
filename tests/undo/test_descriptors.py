"""The kernel's open files, pipes, sockets, locks and shared memory across a frozen fork."""

import socket

import pytest

from support import Gateway, stdout_of

pytestmark = [pytest.mark.process_only, pytest.mark.on_newest_python]

PRELUDE = """
import asyncio, ctypes, fcntl, mmap, multiprocessing, os, pty, select, selectors, shutil, signal, socket, sqlite3
import struct, subprocess, sys, tempfile, termios, time
from pathlib import Path
import numpy as np
libc = ctypes.CDLL(None)

def outcome(call, *arguments):
    try:
        return call(*arguments)
    except Exception as error:
        return type(error).__name__

def written(name, data=b'0123456789'):
    Path(name).write_bytes(data)
    return name

def locks(file):
    lines = Path(f'/proc/self/fdinfo/{file.fileno()}').read_text().splitlines()
    return sorted((*line.split()[2:5], *line.split()[7:]) for line in lines if line.startswith('lock:'))

def tcp_pair(server):
    client = socket.create_connection(server.getsockname()[:2])
    return client, server.accept()[0]

def serves(server):
    with socket.socket(server.family) as client:
        client.connect(server.getsockname())
        with server.accept()[0] as accepted:
            client.send(b'hello')
            return accepted.recv(5)
"""

# Each is a set-up, what the undone cell does, and a probe. A kernel that never ran that cell has the right answer.
CASES = {
    "place and flags": (
        "a = os.open(written('a'), os.O_RDWR); os.read(a, 3); os.set_inheritable(a, True)",
        "os.read(a, 2); fcntl.fcntl(a, fcntl.F_SETFL, os.O_APPEND); os.set_inheritable(a, False)",
        "os.read(a, 2), fcntl.fcntl(a, fcntl.F_GETFL), os.get_inheritable(a)",
    ),
    "duplicates": (
        "b = os.open(written('b'), os.O_RDONLY); b_dup = os.dup(b); b_other = os.open('b', os.O_RDONLY)\n"
        "b_late = os.dup(b)",
        "os.read(b, 4); os.close(b_dup)",
        "os.read(b, 2), os.read(b_dup, 2), os.read(b_other, 2), os.read(b_late, 2), os.get_blocking(b)",
    ),
    "replaced file": (
        "c = open('c', 'w'); c.write('saved '); c.flush(); c.write('buffered')",
        "c.close(); os.replace(written('c2'), 'c')",
        "c.close(), Path('c').read_text()",
    ),
    "replaced folder": (
        "os.mkdir('d'); written('d/x'); d = os.open('d', os.O_RDONLY); d_path = os.open('d', os.O_PATH)",
        "shutil.rmtree('d')",
        "os.listdir(d), os.stat('x', dir_fd=d_path).st_size",
    ),
    "file made read-only": (
        "e = os.open('e', os.O_CREAT | os.O_WRONLY, 0o400)",
        "os.write(e, b'undone')",
        "os.write(e, b'kept'), Path('e').read_bytes(), os.stat('e').st_mode",
    ),
    "files of the image and of Linux": (
        "f = open(os.__file__, 'rb', 0); f.read(9); f_proc = open('/proc/self/stat'); f_null = open(os.devnull)",
        "f.read(); f_proc.read(); f_null.close()",
        "f.read(9), int(f_proc.read().split()[0]) == os.getpid(), f_null.read()",
    ),
    "locks": (
        "g = [open(written(f'g{n}'), 'r+') for n in range(3)]\n"
        "fcntl.flock(g[0], fcntl.LOCK_EX); fcntl.lockf(g[1], fcntl.LOCK_EX, 2, 1); fcntl.lockf(g[1], "
        "fcntl.LOCK_SH, 0, 5)\n"
        "fcntl.fcntl(g[2], 37, struct.pack('hhqqi4x', fcntl.F_WRLCK, 0, 3, 4, 0))",
        "assert all(map(locks, g)); g[0].close(); fcntl.flock(open('g0'), fcntl.LOCK_EX | fcntl.LOCK_NB); g[1].close()",
        "list(map(locks, g))",
    ),
    "SQLite in a transaction": (
        "h = [sqlite3.connect(f'h{n}.db') for n in range(2)]; h[1].execute('pragma journal_mode=wal')\n"
        "for db in h:\n"
        "    db.executescript('pragma cache_size=5; pragma temp.cache_size=5; create table t(x); "
        "create temp table u(x)')\n"
        "    for table in 'tu': db.executemany(f'insert into {table} values (?)', [('x' * 999,)] * 200)",
        "for db in h: db.executescript('delete from t; delete from u; insert into t values (1)'); db.close()",
        "[(outcome(sqlite3.connect(f'h{n}.db', timeout=0).execute, 'insert into t values (2)'), db.commit(),"
        " db.execute('select count(*) from t union all select sum(length(x)) from u').fetchall(),"
        " db.execute('pragma integrity_check').fetchall(),"
        " subprocess.getoutput(f'''python -I -c \"import sqlite3; print(*sqlite3.connect('h{n}.db')"
        ".execute('select count(*) from t'))\"''')) for n, db in enumerate(h)]",
    ),
    "DuckDB": (
        "import duckdb; i = duckdb.connect('i.duckdb'); i.execute('create table t as from range(999)'); "
        "i.execute('checkpoint')\n"
        "i.execute('insert into t values (7)')",
        "i.execute('delete from t'); i.close()",
        "i.execute('insert into t values (1)').fetchall(), i.close(), "
        "duckdb.connect('i.duckdb').execute('select sum(range) from t').fetchall()",
    ),
    "files without a name": (
        "j = [tempfile.TemporaryFile(buffering=0), open(libc.memfd_create(b'j', 0), 'r+b', 0)]\n"
        "for one in j: one.write(b'head'); one.seek(2**32); one.write(b'tail'); one.seek(2)\n"
        "j_map = mmap.mmap(j[0].fileno(), 4)",
        "for one in j: one.write(b'undone'); one.truncate()",
        "j_map.write(b'HEAD'), [(one.read(3), one.seek(-4, 2), one.read(), "
        "os.fstat(one.fileno()).st_blocks) for one in j]",
    ),
    "anonymous shared memory": (
        "k = mmap.mmap(-1, 2**30); k[-4:] = b'kept'; k_value = multiprocessing.Value('i', 1)\n"
        "k_places = multiprocessing.get_context('fork').Semaphore(2)",
        "k[:4] = k[-4:] = b'lost'; k_value.value = 2; k_places.acquire()",
        "k[:4], k[-4:], k_value.value, k_places.get_value(),"
        " os.waitpid(os.fork() or os._exit(k.write(b'fork')), 0)[1], k[:4]",
    ),
    "mapped files": (
        "m = [np.memmap(f'm{n}', 'u1', 'w+', shape=4) for n in range(2)]; m[0][:] = m[1][:] = 1\n"
        "import pyarrow\n"
        "with pyarrow.memory_map(written('m2')) as file: m_arrow = file.read_buffer()",
        "m[0][:] = m[1][:] = 2; os.remove('m1'); os.remove(written('m2', b''))",
        "[(one.__iadd__(2).tolist(), Path(one.filename).read_bytes()) for one in m], m_arrow.to_pybytes()",
    ),
    "pipes": (
        "n_out, n_in = os.pipe(); fcntl.fcntl(n_in, 1031, 2**18); os.write(n_in, b'x' * 99999); "
        "os.set_blocking(n_out, False)\n"
        "n_done = subprocess.Popen(['echo', 'unread'], stdout=-1); n_done.wait()\n"
        "os.mkfifo('n'); n_fifo = os.open('n', os.O_RDONLY | os.O_NONBLOCK); written('n')",
        "os.close(n_in); os.read(n_out, 2**18); assert os.read(n_out, 1) == b''; n_done.stdout.read(); os.remove('n')",
        "os.write(n_in, b'y'), len(os.read(n_out, 2**18)), outcome(os.read, n_out, 1), n_done.stdout.read(),"
        " written('n', b'!'), os.read(n_fifo, 99)",
    ),
    "a duplicate of stdout": (
        "o = os.dup(1)",
        "os.close(o)",
        "os.write(o, b'through the duplicate'), sys.stdout.flush()",
    ),
    "listeners": (
        "p = [socket.create_server(('127.0.0.1', 0)), socket.create_server('p.sock', family=socket.AF_UNIX), "
        "socket.socket()]\n"
        "p[0].setsockopt(6, socket.TCP_NODELAY, 1); p[0].settimeout(9)\n"
        # The last leaves a closed connection on its port, and may not reuse that.
        "p[2].bind(('127.0.0.1', 0)); p[2].listen(); serves(p[2])",
        "address = p[0].getsockname(); p[0].close(); socket.create_server(address); serves(p[2]); os.remove('p.sock')",
        "[(serves(one), one.getsockopt(1, socket.SO_REUSEADDR), os.get_blocking(one.fileno())) for one in p],"
        " p[0].getsockopt(6, socket.TCP_NODELAY)",
    ),
    "datagrams": (
        "q = [socket.socket(family, socket.SOCK_DGRAM) for family in [socket.AF_INET] * 2 + [socket.AF_UNIX] * 2]\n"
        "q[1].bind(('127.0.0.1', 0)); q[0].connect(q[1].getsockname()); q[3].bind('\\0q'); q[2].connect('\\0q')",
        "q[0].send(b'undone'); q[2].send(b'undone')",
        "q[0].send(b'a'), q[1].recv(9), q[2].send(b'b'), q[3].recv(9)",
    ),
    "pairs": (
        "r = [socket.socketpair(), socket.socketpair(), socket.socketpair(type=socket.SOCK_SEQPACKET), "
        "tcp_pair(p[0])]\n"
        "for n, (left, right) in enumerate(r): left.send(b'%d' % n); left.send(b'+'); right.send(b'back')\n"
        "r[1][0].shutdown(socket.SHUT_WR); r_half, right = socket.socketpair(); right.send(b'last'); right.close()",
        "for left, right in r: right.recv(9); left.recv(9); right.close(); assert outcome(left.recv, "
        "9) in (b'', 'ConnectionResetError')\n"
        "r_half.recv(9)",
        "[(right.recv(9), right.send(b'!'), left.recv(9), outcome(right.recv, 9, "
        "socket.MSG_DONTWAIT)) for left, right in r],"
        " r_half.recv(9), r_half.recv(9)",
    ),
    "selectors and loops": (
        "s = selectors.EpollSelector(); s_pair = socket.socketpair(); s.register(s_pair[0], "
        "selectors.EVENT_READ, 'first')\n"
        "import concurrent.futures; s_loop = asyncio.new_event_loop()\n"
        "def in_thread(call):\n"
        "    with concurrent.futures.ThreadPoolExecutor() as pool: return pool.submit(call).result(9)",
        "s.unregister(s_pair[0]); s_loop.close()",
        "s.select(0), s_pair[1].send(b'x'), [key.data for key, _ in s.select(0)],"
        " in_thread(lambda: s_loop.run_until_complete(asyncio.to_thread(time.sleep, 0.01)))",
    ),
    "counters and timers": (
        "t = libc.eventfd(5, os.O_NONBLOCK); t_timer = libc.timerfd_create(1, 0); signal.alarm(9000)\n"
        "libc.timerfd_settime(t_timer, 0, struct.pack('4l', 7, 0, 9000, 0), None); "
        "t_left = ctypes.create_string_buffer(32)",
        "os.read(t, 8); libc.timerfd_settime(t_timer, 0, bytes(32), None); signal.alarm(0)",
        "os.read(t, 8), libc.timerfd_gettime(t_timer, t_left), [n // 1000 or n for n in struct.unpack('4l', "
        "t_left)[::2]],"
        " signal.alarm(0) // 1001",
    ),
    "a watch": (
        "os.mkdir('u'); u = libc.inotify_init1(os.O_NONBLOCK); libc.inotify_add_watch(u, b'u', 0x100)",
        "written('u/undone')",
        "written('u/kept'), os.read(u, 999)",
    ),
    "a terminal": (
        "v, v_side = pty.openpty(); import tty",
        "tty.setraw(v_side)",
        "os.write(v_side, b'line\\n'), select.select([v], [], [], 9) and os.read(v, 99)",
    ),
}


def answers(box):
    return {name: stdout_of(box, f"print(({probe}))") for name, (_, _, probe) in CASES.items()}


def test_everything_comes_back_as_in_a_kernel_left_alone(new_box):
    with new_box() as alone, new_box() as box:
        for one in (alone, box):
            stdout_of(one, "\n".join([PRELUDE, *(set_up for set_up, _, _ in CASES.values())]))
        expected = answers(alone)
        box.checkpoint("set up")
        run = box.run("\n".join([*(undone for _, undone, _ in CASES.values()), "1 / 0"]), atomic=True)
        assert (run.error.name, run.rolled_back, run.losses) == ("ZeroDivisionError", True, [])
        assert answers(box) == expected
        for _ in range(2):
            box.rollback("set up")
            assert box.run("pass").losses == []
            assert answers(box) == expected


def test_a_frozen_copy_keeps_no_process_waiting_and_no_space_taken(box):
    stdout_of(
        box,
        PRELUDE
        + """
cat = subprocess.Popen('cat', stdin=-1)
near, far = socket.socketpair(); by_socket = subprocess.Popen('cat', stdin=far); far.close()
master, side = pty.openpty(); by_terminal = subprocess.Popen('cat', stdin=side, stderr=-3); os.close(side)
unnamed = tempfile.TemporaryFile(); unnamed.write(bytes(2**20))
mapped = np.memmap('mapped', 'u1', 'w+', shape=2**20); mapped[:] = 1
""",
    )
    box.checkpoint()
    run = box.run(
        """
for end, process in (cat.stdin, cat), (near, by_socket), (open(master), by_terminal):
    end.close(); process.wait(20)
used = shutil.disk_usage('.').used
unnamed.close(); del mapped; os.remove('mapped')
print((used - shutil.disk_usage('.').used) >> 20)
""",
        atomic=True,
    )
    assert (run.error, run.stdout) == (None, "2\n")


def test_shared_memory_is_found_on_a_linux_that_cannot_be_asked_for_one_mapping(box):
    stdout_of(box, "import sys; sys.modules['firecell_guest._system.shared_mappings']._PROCMAP_QUERY = 0")
    stdout_of(box, "import mmap; shared = mmap.mmap(-1, 4); shared[:] = b'kept'")
    assert box.run("shared[:] = b'lost'; 1 / 0", atomic=True).rolled_back
    assert stdout_of(box, "print(shared[:])") == "b'kept'"


def test_what_cannot_come_back_is_named(box):
    stdout_of(
        box,
        PRELUDE
        + """
same, changed = tempfile.TemporaryFile(buffering=0), open('changed', 'w+b', 0); os.remove('changed')
for one in same, changed: os.posix_fallocate(one.fileno(), 0, 129 * 2**20); one.write(b'kept'); one.seek(0)
cut, whole = (np.memmap(written(name), 'u1', 'c') for name in ('cut', 'whole')); cut[0] = whole[0] = 7
server = socket.create_server(('127.0.0.1', 8000)); waiting = socket.create_connection(('127.0.0.1', 8000))
""",
    )
    run = box.run("same.read(2); changed.write(b'lost'); written('cut'); whole[0] = 8; 1 / 0", atomic=True)
    assert run.losses == [
        "the changes to the private mapping of `/home/user/cut` (the file was truncated since)",
        "the open file `/home/user/changed` (over 128 MiB is not copied, so later writes were not undone)",
        "the connection to `127.0.0.1:8000` (it was closed since)",
        "the socket at `127.0.0.1:8000` (only the connections that were waiting)",
    ]
    assert stdout_of(box, "print(same.read(4), serves(server), whole[0])") == "b'kept' b'hello' 7"


def test_a_connection_out_of_the_sandbox_lasts_until_the_living_kernel_closes_it(backend, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = f"127.0.0.1:{server.getsockname()[1]}"
        with Gateway(tmp_path, f"--backend={backend}", "--pool=0", f"--allow-private={place}") as gateway:
            box = gateway.sandbox(network={"forwards": {"db": place}})
            stdout_of(box, PRELUDE + "db = socket.create_connection(os.environ['FIRECELL_FORWARD_DB'].split(':'), 20)")
            with server.accept()[0] as peer:
                peer.settimeout(20)
                for undone in ("time.sleep(0.8); 1 / 0", "db.close(); 1 / 0", "os._exit(1)"):
                    run = box.run(undone, atomic=True)
                    assert (run.rolled_back, run.losses) == (True, [])
                    peer.send(b"ping")
                    stdout_of(box, "db.send(db.recv(4))")
                    assert peer.recv(4) == b"ping"
                box.checkpoint("connected")
                stdout_of(box, "db.close()")
                assert peer.recv(1) == b""
            box.rollback("connected")
            run = box.run("db.recv(1)")
            assert run.error.name == "ConnectionResetError"
            (loss,) = run.losses
            assert loss.startswith("the connection to `127.0.0.1:")
