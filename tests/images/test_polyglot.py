"""Bash, R, JavaScript and TypeScript on the `polyglot` image. .ci/image-backends builds it, and runs this file."""

import io
import json
import re

import pytest
from PIL import Image

from firecell import Sandbox
from support import IMAGE_DATA_DIR, REPOSITORY, firecell, wait_for
from support.image import why_not_built

pytestmark = pytest.mark.skipif(bool(why_not_built("polyglot")), reason=str(why_not_built("polyglot")))

# For each language: set x, print x and $A, fail, print and then spin, and exit with code 3.
PHRASES = {
    "bash": ("x=1", 'echo "$x $A"', "false", "echo on; while :; do :; done", "exit 3"),
    "r": ("x <- 1", "cat(x, Sys.getenv('A'), fill = TRUE)", "stop('no')", "cat('on')\nrepeat {}", "q(status = 3)"),
    "js": ("var x = 1", "console.log(x, process.env.A)", "null.x", "console.log('on'); for (;;);", "Deno.exit(3)"),
}


@pytest.fixture(scope="module")
def box(backend):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIRECELL_DATA_DIR", str(IMAGE_DATA_DIR))
        sandbox = Sandbox(backend=backend, image="polyglot", env={"A": "sandbox"})
    with sandbox:
        yield sandbox


def succeeded(box, language, code, **options):
    run = box.run(code, language=language, **options)
    assert run.status == "ok", run.error
    return run


def r_table(box, code):
    (result,) = succeeded(box, "r", code).results
    assert result.kind == "table"
    return result.table


def begun(box, language, code):
    cell = box.submit(code, language=language).id
    wait_for(lambda: box.executions.output(cell), 60)
    return cell


@pytest.mark.parametrize("language", PHRASES)
def test_errors_interrupts_timeouts_and_deaths_are_told_as_they_are(box, language):
    assign, show, fail, spin, leave = PHRASES[language]
    count = succeeded(box, language, assign).execution_count
    assert succeeded(box, language, show, env={"A": "é'\"\\$x"}).stdout == "1 é'\"\\$x\n"
    failed = box.run(fail, language=language, env={"A": "cell"})
    assert (failed.status, failed.execution_count, bool(failed.error.message)) == ("error", count + 2, True)

    cell = begun(box, language, spin)
    box.interrupt()
    stopped = box.executions.get(cell)
    assert (stopped.status, stopped.error.name, stopped.stderr) == ("interrupted", "KeyboardInterrupt", "")
    late = box.run(spin, language=language, timeout=0.5)
    assert (late.status, late.state_lost) == ("timeout", False)
    assert succeeded(box, language, show).stdout == "1 sandbox\n"

    died = box.run(leave, language=language)
    assert (died.status, died.state_lost, "code 3" in died.error.message) == ("died", True, True)
    fresh = succeeded(box, language, assign)
    assert (fresh.execution_count, fresh.state_lost, fresh.files) == (1, False, [])


def test_the_languages_share_files(box):
    made = succeeded(box, "bash", "printf 'n\\n1\\n2\\n' > a.csv")
    assert [one.path for one in made.files] == ["a.csv"]
    succeeded(box, "r", "writeLines(format(sum(read.csv('a.csv')$n)), 'b.txt')")
    succeeded(
        box, "ts", "const n: number = +Deno.readTextFileSync('b.txt'); Deno.writeTextFileSync('c.txt', `${n * 2}`)"
    )
    assert succeeded(box, "python", "print(open('c.txt').read())").stdout == "6\n"


@pytest.mark.process_only
def test_an_r_data_frame_is_a_typed_table(box):
    table = r_table(
        box,
        """data.frame(
            i = c(1L, NA), f = c(0.1, -Inf), nan = c(NaN, 1e300), s = c('é', NA), b = c(TRUE, NA),
            d = as.Date(c('2024-02-29', NA)), t = as.POSIXct(c('2024-01-02 03:04:05.5', NA), tz = 'Europe/Paris'),
            k = factor(c('high', NA), c('low', 'high'), ordered = TRUE), u = as.difftime(c(90, NA), units = 'mins'),
            l = I(list(1:2, NULL)), row.names = c('p', 'q'))""",
    )
    types = "string integer float float string boolean date datetime category duration list"
    assert [column.type for column in table.columns] == types.split()
    assert table.rows == [
        [
            "p",
            1,
            0.1,
            None,
            "é",
            True,
            "2024-02-29",
            "2024-01-02T03:04:05.500000+01:00",
            "high",
            "P0DT1H30M0S",
            "[1,2]",
        ],
        ["q", None, "-Infinity", 1e300, *[None] * 7],
    ]
    assert (table.index_columns, table.truncated) == (1, False)
    frame = table.to_pandas()
    assert (list(frame.k.cat.categories), frame.k.cat.ordered) == (["low", "high"], True)
    assert str(frame.t.dt.tz) == "Europe/Paris"


@pytest.mark.process_only
def test_r_tables_of_odd_shapes(box):
    long = r_table(box, "data.frame(n = 1:100000, text = strrep('a', 2000))[-1, ]")
    assert (long.total_rows, len(long.rows), long.index_columns, long.cut_values) == (99_999, 100, 0, 100)
    assert (long.rows[0], long.truncated) == ([2, "a" * 999 + "…"], True)
    assert r_table(box, "data.frame(k = factor('a'))").columns[0].categories == ["a"]
    empty = r_table(box, "iris[0, 4:5]")
    assert ([column.type for column in empty.columns], empty.rows) == (["float", "category"], [])
    nested = r_table(box, "aggregate(mpg ~ cyl, mtcars, range)")
    assert ([column.name for column in nested.columns], nested.rows[0]) == (["cyl", "mpg.1", "mpg.2"], [4, 21.4, 33.9])
    assert r_table(box, "tibble::tibble(`a b` = 1:2)").rows == [[1], [2]]


def test_r_gives_pictures_text_and_the_output_of_its_programs(box):
    code = "plot(cars); library(ggplot2); ggplot(cars, aes(speed, dist)) + geom_point(); 1 + 1; system('echo sub')"
    run = succeeded(box, "r", code)
    pictures = [Image.open(io.BytesIO(one.png)).convert("RGBA") for one in run.results if one.kind == "image"]
    assert [picture.convert("L").getextrema() for picture in pictures] == [(0, 255)] * 2
    assert [one.text for one in run.results if one.kind == "text"] == ["[1] 2"]
    assert run.stdout == "sub\n"
    assert succeeded(box, "r", "nchar(readline('Go on?'))").results[0].text == "[1] 0"
    error = box.run("f <- function() stop('boom'); f()", language="r").error
    assert (error.message, error.traceback.partition("\n")[0]) == ("Error in f(): boom",) * 2


def test_javascript_loses_no_output_and_names_its_errors(box):
    code = "for (let n = 0; n < 5000; n++) console.log(n); process.stderr.write('e'); ({a: require('os').EOL})"
    run = succeeded(box, "js", code)
    assert (run.stdout.split(), run.stderr) == ([str(n) for n in range(5000)], "e")
    assert [(one.text, one.is_value) for one in run.results] == [('{ a: "\\n" }', True)]
    (page,) = succeeded(box, "js", "Deno.jupyter.html`${'a'.repeat(8e6)}`").results
    assert len(page.mime["text/html"]) == 8_000_000
    error = box.run("\nlet = = 1", language="js").error
    assert (error.name, "2:7" in error.message) == ("SyntaxError", True)
    stray = "setTimeout(() => { throw new Error('stray') }); await new Promise(done => setTimeout(done, 50))"
    assert "stray" in succeeded(box, "js", stray).stderr

    context = box.contexts.create("js")
    cell = box.submit("console.log('on'); await new Promise(done => setTimeout(done, 6e5))", context=context).id
    wait_for(lambda: box.executions.output(cell))
    box.contexts.interrupt(context)
    stopped = box.executions.get(cell)
    assert (stopped.status, stopped.state_lost) == ("interrupted", True)
    box.contexts.remove(context)


def test_a_fork_keeps_each_language_or_says_that_it_does_not(box):
    for language, (assign, *_) in PHRASES.items():
        succeeded(box, language, assign)
    with box.fork(accept_loss=True)[0] as child:
        is_exact = box.info().abilities.snapshots == "exact"
        assert ({"bash:*", "r:*", "javascript:*"} <= {*child.info().lost_variables}) != is_exact
        for language, (_, show, *_) in PHRASES.items():
            run = child.run(show, language=language)
            assert (run.stdout == "1 sandbox\n", run.state_lost) == (is_exact, not is_exact), run
            assert succeeded(box, language, show).stdout == "1 sandbox\n"


@pytest.mark.process_only
def test_firecell_run_takes_the_language_from_a_files_name(backend, tmp_path):
    (tmp_path / "means.R").write_bytes(b"\xef\xbb\xbfmeans <- aggregate(len ~ supp, ToothGrowth, median)\r\nmeans\r\n")
    arguments = ("run", "means.R", "--image=polyglot", f"--backend={backend}", "--json")
    done = firecell(*arguments, cwd=tmp_path, env={"FIRECELL_DATA_DIR": str(IMAGE_DATA_DIR)})
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["results"][0]["table"]["rows"] == [["OJ", 22.7], ["VC", 16.5]]


@pytest.mark.process_only
def test_the_manuals_example(backend, monkeypatch):
    monkeypatch.setenv("FIRECELL_DATA_DIR", str(IMAGE_DATA_DIR))
    monkeypatch.setenv("FIRECELL_BACKEND", backend)
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/sandboxes/languages.md").read_text(), re.DOTALL)
    (example,) = (block for block in blocks if "polyglot" in block)
    exec(example, {})
