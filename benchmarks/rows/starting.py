"""From asking for a sandbox to holding its first result, and the memory that it then takes."""

import contextlib
import functools
import operator
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat

from rows.bench import PEER, SETTLE_S, Outcome, Row, timed
from rows.servers import KernelGateway, environment, expect

TABLE = "import pandas as pd\npd.DataFrame({'region': ['North', 'South'], 'sales': [3.5, 4.25]})"
CHART = "import matplotlib.pyplot as plt\nplt.plot([1, 2, 3], [3.5, 4.25, 2.0])\nplt.title('Sales')\nplt.show()"
IDLE_S = 300
AT_ONCE = 50

_GATEWAY = KernelGateway.name
_IDLE_GATEWAYS = 3
_PEER_ATTEMPTS = 3
_SANDBOXES_IN_A_SAMPLE = 5
# All that Linux cannot drop, its own share included.
_HELD_MEMORY = ("AnonPages", "Shmem", "PageTables", "KernelStack", "SUnreclaim", "Percpu")


def first_table(server, code=TABLE):
    path, bundle = server.first_result(code)
    expect("<td>4.25</td>" in bundle["text/html"], bundle)
    return path


def first_chart(server):
    path, bundle = server.first_result(CHART)
    expect(bundle["image/png"].startswith("iVBOR"), bundle)
    expect(isinstance(server, KernelGateway) or bundle["chart"]["axes"][0]["series"][0]["y"] == [3.5, 4.25, 2], bundle)
    return path


def _one_start(first, server):
    time.sleep(SETTLE_S)
    elapsed_ms, path = timed(first, server)
    server.fetch("DELETE", path)
    server.wait_until_rested()
    return elapsed_ms


def _starts(first, pool, bench):
    servers = {PEER: bench.kernel_gateway, **bench.gateways(pool)}
    return bench.take_turns(functools.partial(_one_start, first), servers, 15)


@functools.cache
def _idle_gateways(bench):
    """Start a gateway for each sample, since only its first request finds it idle."""
    count = bench.trials(_IDLE_GATEWAYS)
    gateways = {backend: [bench.new_gateway(backend, pool=1) for _ in range(count)] for backend in bench.backends}
    for gateway in (one for some in gateways.values() for one in some):
        gateway.wait_until_rested()
        _one_start(first_table, gateway)
    return gateways, time.monotonic()


def _after_idling(bench):
    gateways, since = _idle_gateways(bench)
    time.sleep(max(0, since + IDLE_S - time.monotonic()))
    samples = {backend: [_one_start(first_table, one) for one in some] for backend, some in gateways.items()}
    peer = bench.take_turns(functools.partial(_one_start, first_table), {PEER: bench.kernel_gateway}, 5)
    return Outcome({**peer.samples, **samples})


def _delete_all(server, paths):
    with ThreadPoolExecutor(len(paths)) as threads:
        list(threads.map(functools.partial(server.fetch, "DELETE"), paths))


def _burst(server):
    server.fetch("DELETE", first_table(server))
    time.sleep(2 * SETTLE_S)
    with ThreadPoolExecutor(AT_ONCE) as threads:
        elapsed_ms, paths = timed(lambda: list(threads.map(first_table, [server] * AT_ONCE)))
    _delete_all(server, paths)
    return elapsed_ms


def _many_at_once(bench):
    notes = []

    def peer_burst():
        """Time the peer's burst, and try again if a kernel never answers, which says nothing of speed."""
        for _ in range(_PEER_ATTEMPTS):
            with KernelGateway().running(bench.folder) as server, contextlib.suppress(TimeoutError):
                return _burst(server)
            notes.append(f"A burst was run again, because one of {_GATEWAY}'s kernels never answered.")
        sys.exit(f"{_GATEWAY} did not finish a burst in {_PEER_ATTEMPTS} attempts")

    bursts = {backend: functools.partial(_burst, server) for backend, server in bench.gateways().items()}
    return Outcome(bench.take_turns(operator.call, {PEER: peer_burst, **bursts}, 2, warm_up=False).samples, notes)


def _held_mib():
    time.sleep(2 * SETTLE_S)
    lines = (line.replace(":", "").split() for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(words[1]) for words in lines if words[0] in _HELD_MEMORY) / 1024


def _memory(bench):
    """Measure the whole machine's memory: a sum over processes misses page tables and gVisor's memory file."""
    code, samples = f"import matplotlib.pyplot\n{TABLE}", {}
    for name, server in {PEER: bench.kernel_gateway, **bench.gateways()}.items():
        paths, samples[name] = [first_table(server, code)], []
        before = _held_mib()
        for _ in range(bench.trials(3)):
            paths += [first_table(server, code) for _ in range(_SANDBOXES_IN_A_SAMPLE)]
            after = _held_mib()
            samples[name].append((after - before) / _SANDBOXES_IN_A_SAMPLE)
            before = after
        _delete_all(server, paths)
    return Outcome(samples)


def _cold_command(bench):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("assert 1+1 == 2")])
    nbformat.write(notebook, bench.folder / "one.ipynb")
    scripts = Path(sys.executable).parent
    commands = {PEER: ([scripts / "jupyter", "execute", "one.ipynb"], {}, "")}
    for backend in bench.backends:
        variables = {"FIRECELL_DATA_DIR": str(bench.data_dir(backend))}
        commands[backend] = ([scripts / "firecell", "run", f"--backend={backend}", "-c", "1+1"], variables, "2")

    def trial(subject):
        command, variables, answer = subject
        options = {"cwd": bench.folder, "env": environment(bench.folder) | variables, "capture_output": True}
        time.sleep(SETTLE_S)
        elapsed_ms, ended = timed(lambda: subprocess.run(command, text=True, **options))
        expect((ended.returncode, ended.stdout.strip()) == (0, answer), ended)
        return elapsed_ms

    return bench.take_turns(trial, commands, 5)


ROWS = [
    Row("table", "Create to first table, pool off", _GATEWAY, 20, functools.partial(_starts, first_table, 0)),
    Row("pool", "Create to first table, from the pool", _GATEWAY, 50, functools.partial(_starts, first_table, 1)),
    Row("idle", "The same, after 5 idle minutes", _GATEWAY, 50, _after_idling, prepare=_idle_gateways),
    Row("chart", "Create to first chart, from the pool", _GATEWAY, 12, functools.partial(_starts, first_chart, 1)),
    Row("memory", "One more idle sandbox", _GATEWAY, 4, _memory, unit="MiB"),
    Row("burst", f"{AT_ONCE} creates at once, to the last table", _GATEWAY, 15, _many_at_once),
    Row("cold", "`firecell run -c 1+1`, from cold", "`jupyter execute`", 1, _cold_command),
]
