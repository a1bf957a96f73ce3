"""The operator's file: a mistake in it names the key, and the limits that follow from it never pass a ceiling."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import asdict

from firecell import InvalidRequest, Limits
from firecell._config import Config, config_path, load_config
from firecell._config.limits import Ceilings, Defaults, LimitsConfig
from firecell._models.machines import MachineSpec
from support.docs import examples

GOOD = "[limits.default]\nmemory_mb = 512\n\n[capacity]\nwait = 1\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(content):
        (file := tmp_path / "firecell.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(file)

    return write_and_load


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[limit]", "`limit`"),
        ("[limits]\nmemory_mb = 512", "`memory_mb`.*`limits`"),
        ("[limits.max]\nmemory = 512", "`memory`.*`limits.max`"),
        ("[limits.default]\nlifetime = 60", "`lifetime`.*`limits.default`"),
        ("[limits.max]\nmemory_mb = '2G'", "`int`.*`limits.max.memory_mb`"),
        ("[limits.max]\nmemory_mb = 64", ">= 128.*`limits.max.memory_mb`"),
        ("[limits.max]\nprocesses = true", "`limits.max.processes`"),
        ("[limits.max]\ncpus = nan", "`limits.max.cpus`"),
        ("[limits.max]\nlifetime = inf", "`limits.max.lifetime`"),
        ("[limits.max]\ntimeout = 00:05:00", "`limits.max.timeout`"),
        ("[limits]\nrequire_hard = 'no'", "`limits.require_hard`"),
        ("e2b.root = true\nlimits.allow_root = false", "`e2b.root`.*`limits.allow_root` is false"),
        ("e2b.root = true\nlimits.require_hard = true", "`e2b.root`.*`limits.require_hard` needs `limits.allow_root`"),
        ("[[limits]]", "`limits`"),
        ("[capacity]\nrunning = 0", "`capacity.running`"),
        ("[limits]\ndefault.cpus = 2\nmax.cpus = 1.5", "`limits.default.cpus` is 2.*`limits.max.cpus`, 1.5"),
        ("[limits]\ndefault.ttl = 90\nmax.lifetime = 60", "`limits.default.ttl`.*`limits.max.lifetime`"),
        ("[capacity]\nwait = 1\nwait = 2", "line 3"),
        ("[capacity]\nwait = 1,5", "line 2"),
        (f"[capacity]\nwait = {'9' * 5000}", "not TOML"),
        (f"a = {'[' * 100_000}", "not TOML"),
        (GOOD.encode("utf-16"), "UTF-8"),
        ("#" * (2**20 + 1), "over 1,048,576 bytes"),
    ],
    ids=lambda value: repr(value[:40]),
)
def test_a_mistake_names_the_file_and_the_key(load, text, named):
    with pytest.raises(InvalidRequest, match=f"firecell.toml.*{named}"):
        load(text)


@pytest.mark.parametrize("text", [GOOD, GOOD.replace("\n", "\r\n"), f"\ufeff{GOOD}", GOOD.rstrip()])
def test_a_file_reads_the_same_however_an_editor_saved_it(load, text):
    config = load(text)
    assert (config.limits.default.memory_mb, config.capacity.wait) == (512, 1)


def test_no_file_and_an_empty_one_give_the_built_in_defaults(load):
    assert load("") == load_config(None) == Config()
    assert Config().limits.spec_for(Limits()) == MachineSpec(2048, None, 1024, 256, 4096, None)


def test_the_option_wins_over_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRECELL_CONFIG", str(tmp_path / "variable"))
    assert (config_path().name, config_path(tmp_path / "option").name) == ("variable", "option")


def test_the_manuals_example_loads(load):
    (text,) = examples("docs/operations/limits.md", "toml")
    assert load(text).limits.spec_for(Limits()).memory_mb == 1024


_RANGES = {
    "memory_mb": st.integers(128, 8192),
    "cpus": st.floats(0.1, 8),
    "disk_mb": st.integers(1, 8192),
    "processes": st.integers(4, 1000),
    "open_files": st.integers(128, 10_000),
    "output_mb": st.integers(1, 100),
}
_SOME_LIMITS = st.fixed_dictionaries({}, optional=_RANGES)


@given(_SOME_LIMITS, _SOME_LIMITS, _SOME_LIMITS)
def test_a_request_is_refused_or_gets_what_it_asked_within_every_ceiling(asked, defaults, ceilings):
    defaults = {name: min(value, ceilings.get(name, value)) for name, value in defaults.items()}
    config = LimitsConfig(default=Defaults(**defaults), max=Ceilings(**ceilings))
    if any(value > ceilings.get(name, value) for name, value in asked.items()):
        with pytest.raises(InvalidRequest):
            config.spec_for(Limits(**asked))
        return
    shape = config.spec_for(Limits(**asked))
    given = shape.limits()
    assert [name for name, ceiling in ceilings.items() if not given[name] <= ceiling] == []
    assert 1 <= shape.disk_mb <= shape.memory_mb - 96
    if "disk_mb" in asked:
        asked["disk_mb"] = min(asked["disk_mb"], shape.memory_mb - 96)
    assert asked.items() <= given.items()
    assert (config.spec_for_saved(shape), set(given)) == (shape, set(asdict(Limits())))


@pytest.mark.parametrize(
    ("asked", "root", "expected"),
    [
        ({}, False, (2048, 1024, False)),
        ({"memory_mb": 512, "disk_mb": 256}, False, (512, 256, False)),
        ({"memory_mb": 512, "disk_mb": 257}, False, (512, 257, True)),
        ({"memory_mb": 512, "disk_mb": 50_000}, False, (512, 50_000, True)),
        ({"disk_mb": 4000}, False, (8000, 4000, True)),
        ({"disk_mb": 4001}, False, (2048, 4001, True)),
        ({"memory_mb": 128}, True, (128, 2048, True)),
        ({"disk_mb": 4000}, True, (2048, 4000, True)),
    ],
)
def test_files_get_a_disk_with_root_or_if_they_could_take_over_half_of_the_memory(asked, root, expected):
    spec = LimitsConfig().spec_for(Limits(**asked), root, offers_disk=True, host_mb=8000)
    assert (spec.memory_mb, spec.disk_mb, spec.has_disk) == expected
