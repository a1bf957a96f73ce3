"""What the gateway removes from a kernel's messages before a Jupyter client gets them."""

import json

import pandas as pd
import pytest

from firecell._jupyter.sanitize.markup import MAX_CLEANED_CHARS, MarkupSanitizer
from firecell._jupyter.sanitize.messages import OutputSanitizer
from firecell._messaging.envelopes import host_message


def guarded(kind, content, channel="iopub"):
    envelope = OutputSanitizer().sanitize(host_message("session", channel, kind, b"{}", content))
    assert json.loads(OutputSanitizer().sanitize(envelope).content) == json.loads(envelope.content)
    return json.loads(envelope.content)


def state_of(**state):
    return guarded("comm_msg", {"comm_id": "c", "data": {"method": "update", "state": state}})["data"]["state"]


@pytest.mark.parametrize(
    "kind", ["TEXT/HTML", "text/html ", "text/html;x=1", "application/pdf", "application/vnd.vega.v5+json", "__proto__"]
)
def test_only_listed_types_pass(kind):
    (shown,) = guarded("inspect_reply", {"data": {kind: "<b>"}}, "shell")["data"].items()
    assert (shown[0], "is left out" in shown[1]) == ("text/plain", True)


def test_a_malformed_message_is_explained_and_a_reply_still_comes():
    bundle = {"data": {"text/html": [["<img>"]]}}
    assert "cannot be made harmless" in guarded("display_data", bundle)["text"]
    reply = guarded("execute_reply", {"status": "ok", "user_expressions": {"x": bundle}}, "shell")
    assert (reply["status"], "user_expressions" in reply) == ("error", False)


@pytest.mark.parametrize("kind", ["text/latex", "text/html", "text/markdown"])
def test_a_formula_makes_no_link(kind):
    (text,) = guarded("display_data", {"data": {kind: "$\\href{java\tscript:run()}{x}$"}})["data"].values()
    assert ("href" in text, "\\href" in text) == (True, False)


@pytest.mark.parametrize(
    ("source", "cleaned"),
    [
        ('<a href="javascript:run()">x</a>', '<a rel="noopener noreferrer">x</a>'),
        ('<a href="data:text/html,x">x</a>', '<a rel="noopener noreferrer">x</a>'),
        ('<img src="../secret.png">', "<img>"),
        ('<p id="jupyter-config-data" data-commandlinker-command="terminal:open">x</p>', "<p>x</p>"),
        ('<p style="position: fixed">x</p><p style="background: u&#114;l(x)">y</p>', "<p>x</p><p>y</p>"),
    ],
)
def test_inline_html_loses_what_reaches_beyond_it(source, cleaned):
    assert MarkupSanitizer().sanitize_html(source) == cleaned


@pytest.mark.parametrize(
    "source",
    [
        "<style>body { display: none }</style>",
        "<style>#T_a, body { display: none }</style>",
        "<style>#T_a { background: url(x) }</style>",
        '<style a="></style><b title=">body { display: none }">',
        '"></iframe><img src=x onerror=run()>',
        pytest.param("<div>" * 50_000, id="deep"),
        pytest.param("".join(f"<b id={number}>" for number in range(20_000)), id="formatting"),
        pytest.param(f"<p><b title={'x' * 10**5}>{'<p>x</p>' * 20_000}</b></p>", id="repeated"),
        pytest.param(f"<table>{'<i></i>' * 50_000}", id="stray"),
        pytest.param("<br>" * MAX_CLEANED_CHARS, id="long"),
    ],
)
def test_html_that_is_not_simple_is_framed_and_never_parsed(source):
    framed = MarkupSanitizer().sanitize_html(source)
    assert framed.startswith('<iframe sandbox="allow-scripts" ')
    assert (framed.count("<"), framed.count('"')) == (2, 8)
    assert MarkupSanitizer().sanitize_html(framed) == framed


def test_tables_stay_inline():
    table = pd.DataFrame({"a": range(60), "b": "text"})
    styler = table.style.background_gradient().bar(subset="a").set_caption("Title")
    for source in (table._repr_html_(), styler.to_html(), styler.set_sticky().to_html()):
        cleaned = MarkupSanitizer().sanitize_html(source)
        assert (cleaned.count("<td"), "<style" in cleaned) == (source.count("<td"), True)


def test_a_widget_of_another_module_becomes_a_notice():
    foreign = {"_model_module": "anywidget", "_esm": "run()"}
    listed = {"method": "update_states", "states": {"c": {"model_module": "anywidget", "state": foreign}}}
    (model,) = guarded("comm_msg", {"comm_id": "control", "data": listed})["data"]["states"].values()
    assert model["model_module"] == "@jupyter-widgets/controls"
    for state in (model["state"], state_of(**foreign), state_of(_view_module=["anywidget"])):
        assert (state["_view_name"], "anywidget" in state["value"], "_esm" in state) == ("LabelView", True, False)


def test_widget_state_cannot_get_around_the_checks():
    assert state_of(target=["IPY_MODEL_a", "outputs"], source=["IPY_MODEL_a", "_view_module"], format="svg+xml") == {}
    assert state_of(__proto__={"outputs": []}, _dom_classes=["<img>"]) == {"_dom_classes": ["<\u2060img>"]}
    data = {"state": {}, "buffer_paths": [["outputs", 0, "data"], ["value"], ["__proto__", "x"]]}
    assert guarded("comm_open", {"comm_id": "c", "data": data})["data"]["buffer_paths"] == [
        ["unused"],
        ["value"],
        ["unused"],
    ]


def test_the_help_menu_gets_only_links_to_the_web():
    links = [{"text": "Help", "url": url} for url in ("javascript:run()", "/files/a.html", "https://example.com")]
    assert guarded("kernel_info_reply", {"help_links": links}, "shell")["help_links"] == links[2:]


def test_typed_text_is_not_echoed_with_changes():
    data = {"method": "echo_update", "state": {"value": "a<b", "index": 1}}
    assert guarded("comm_msg", {"comm_id": "c", "data": data})["data"]["state"] == {"index": 1}
