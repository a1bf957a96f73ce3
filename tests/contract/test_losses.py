"""What a stored copy lacks is named, a copy of it is refused unless that is accepted, and every client is told."""

import sys

import e2b
import pytest
from e2b_code_interpreter import Sandbox as E2bSandbox

from firecell import Sandbox, VariablesNotCarried
from support import TOKEN, stdout_of
from support.e2b import pointed_at
from support.jupyter import Client, text_of
from support.restart import Site

pytestmark = pytest.mark.process_only

LAZY = "fine, lazy = 1, (n for n in [1])"
MANY = """
class Trap:
    def __reduce__(self):
        open('saves', 'a').write('.' * (self is traps[0]))
        return int, ('x',)
traps = [Trap() for _ in range(300)]
globals().update({f'trap{n}': [one] for n, one in enumerate(traps)}, holder={'shared': traps})
globals().update({f'lazy{n}': (n for n in [1]) for n in range(300)}, fine=1)
"""
DENY_AFTER = "import sys; print('{\"decision\": \"%s\"}' % ('deny' if 'WITHHOLD' in sys.stdin.read() else 'allow'))"


def names_in(losses):
    return set("".join(losses).split("`")[1::2])


def test_hundreds_of_variables_that_do_not_save_or_load_are_all_named_after_a_few_saves(box, new_box):
    stdout_of(box, MANY)
    names = {"traps", "holder", *(f"{kind}{n}" for kind in ("trap", "lazy") for n in range(300))}
    saved = box.checkpoint()
    assert set(saved.lost_variables) == names_in(saved.losses) == names
    assert len(box.files.read("saves")) < 10
    with pytest.raises(VariablesNotCarried, match=r"`trap299`.*pass `accept_loss=True`"):
        new_box(checkpoint=saved)
    with new_box(checkpoint=saved, accept_loss=True) as copy:
        first, second = copy.run("print(fine)"), copy.run("1")
        assert (first.stdout, first.state_lost, first.losses, copy.info().losses) == ("1\n", True, *[saved.losses] * 2)
        assert (second.state_lost, second.losses) == (False, [])


@pytest.mark.parametrize(
    "reduced",
    [
        pytest.param("__import__('os')._exit(3)", id="ends the saver"),
        pytest.param("return __import__('os')._exit, (3,)", id="ends the loader"),
        pytest.param("return list, (), None, (bytes(2**20) for _ in range(10**4))", id="is endless"),
    ],
)
def test_a_checkpoint_keeps_at_least_the_files(new_box, reduced):
    with new_box(limits={"memory_mb": 200}) as box:
        stdout_of(box, f"class Bad:\n    def __reduce__(self): {reduced}\nbad = Bad(); open('f', 'w').write('kept')")
        saved = box.checkpoint(accept_loss=True)
    assert saved.lost_variables in (["*"], ["bad"])
    with new_box(checkpoint=saved) as copy:
        run = copy.run("print(open('f').read(), 'bad' in dir())")
        assert (run.stdout, run.state_lost, run.losses) == ("kept False\n", True, saved.losses)


def test_a_loss_that_shows_only_in_the_copy_must_be_accepted_too(box, new_box):
    only_in_trial = "1 / (__import__('socket').gethostname() == 'trial')"
    stdout_of(box, f"class Trap:\n    def __reduce__(self): return eval, ({only_in_trial!r},)\ntrap, fine = Trap(), 1")
    saved = box.checkpoint()
    assert saved.losses == []
    with pytest.raises(VariablesNotCarried, match=r"`trap` \(it does not load again: ZeroDivisionError"):
        new_box(checkpoint=saved)
    with new_box(checkpoint=saved, accept_loss=True) as copy:
        run = copy.run("print(fine)")
        assert (run.stdout, names_in(run.losses), copy.info().lost_variables) == ("1\n", {"trap"}, ["trap"])


def test_each_client_is_refused_with_advice_of_its_own_and_is_told_of_an_accepted_loss(gateway):
    with gateway.sandbox() as box, pointed_at(gateway):
        stdout_of(box, f"{LAZY}; import subprocess; subprocess.Popen(['sleep', '100']).pid")
        saved, facts = box.checkpoint(), r"the variable `lazy` \(.*the process `sleep 100`"
        with pytest.raises(
            VariablesNotCarried, match=rf"{facts}.*made\. To go on without that, pass `accept_loss=True`"
        ):
            box.fork()
        problem = gateway.http.post("/v1/sandboxes", json={"checkpoint": saved.id}).json()
        assert (problem["code"], '`"accept_loss": true`' in problem["detail"]) == ("variables-not-carried", True)
        with pytest.raises(e2b.SandboxException, match=rf"{facts}.*`del` a variable") as refusal:
            E2bSandbox.create(saved.id)
        assert "accept_loss" not in str(refusal.value)

        with Sandbox(gateway.url, TOKEN, checkpoint=saved, accept_loss=True) as copy:
            with Client(gateway, copy.info().kernel_id) as person:
                notices = [text_of(person.run("pass"), "stderr") for _ in range(2)]
            assert (names_in(notices[:1]), notices[1]) == ({"lazy", "sleep 100"}, "")
            with copy.fork()[0] as grandchild:
                assert grandchild.run("1").losses == saved.losses
            theirs = E2bSandbox.connect(copy.id)
            assert [names_in(theirs.run_code("1").logs.stderr) for _ in range(2)] == [{"lazy", "sleep 100"}, set()]
        box.checkpoints.delete(saved)


def test_a_loss_is_masked_and_repeated_until_a_client_has_heard_it_even_across_a_restart(backend, tmp_path):
    (config := tmp_path / "firecell.toml").write_text(
        f"masking = {{values = ['hunter2hunter2'], outputs = true}}\n"
        f"[[hooks.after]]\ncommand = ['{sys.executable}', '-c', '''{DENY_AFTER}''']"
    )
    with Site(tmp_path, backend) as site:
        site.start(f"--config={config}")
        site.run(
            box := site.create(),
            f"{LAZY}; import subprocess; subprocess.Popen(['sh', '-c', 'read x # hunter2hunter2'], stdin=-1)",
        )
        saved = site.ask("POST", f"sandboxes/{box}/checkpoints")
        assert names_in(saved["losses"]) == {"lazy", "sh -c 'read x # [masked]'"}
        site.submit(copy := site.create(checkpoint=saved["id"], accept_loss=True), "1")
        site.restart(f"--config={config}")
        assert site.ask("GET", f"checkpoints/{saved['id']}")["losses"] == saved["losses"]
        site.ask("POST", "sandboxes", 409, checkpoint=saved["id"])
        withheld, later = site.run(copy, "'WITHHOLD'"), site.run(copy, "1")
        assert (withheld["denied"], withheld["state_lost"], withheld["losses"]) == ("after", True, saved["losses"])
        assert (later["state_lost"], later["losses"]) == (False, [])
        assert site.outcome(copy, withheld["id"])["losses"] == saved["losses"]
        for one in (box, copy):
            site.ask("DELETE", f"sandboxes/{one}")
