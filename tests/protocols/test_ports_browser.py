"""Previews in Chromium: an app works, and a hostile page gets nothing of the gateway's or of another preview's."""

import json
import os
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from support import TOKEN
from support.browser import CHROMIUM, NO_NETWORK, TIMEOUT_MS
from support.network import Web, serving
from support.programs.port_app import PORT, start_in

LOOPBACK_ONLY = (
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
)
# Each preview a site of its own; all of one site; and that over plain HTTP, where no `Sec-Fetch-Site` is sent.
DOMAINS = ["localhost", "shared.localhost", "preview.test"]

# Each attempt is true if it got something.
ATTEMPTS = """async ({gateway, kernel, victim}) => {
    const loads = (tag, src) => new Promise(done => {
        const element = Object.assign(document.createElement(tag), {src})
        element.onload = () => done(element); element.onerror = () => done(null)
        document.body.append(element)
    })
    const opens = url => new Promise(done => {
        const line = new WebSocket(url.replace("http", "ws"))
        line.onopen = () => done(true); line.onerror = () => done(false)
    })
    const reads = async (url, options) => !!await (await fetch(url, options)).text()
    const attempts = {
        health: () => reads(gateway + "/healthz"),
        kernels: () => reads(gateway + "/api/kernels", {credentials: "include"}),
        channels: () => opens(`${gateway}/api/kernels/${kernel}/channels`),
        gatewayFrame: async () => (await loads("iframe", gateway + "/healthz")).contentWindow.document.body.innerText,
        gatewayCookie: () => document.cookie.includes("lab"),
        gatewayStorage: () => localStorage.getItem("token"),
        ownLink: () => /fcl/.test(document.cookie + document.referrer),
        worker: () => navigator.serviceWorker.register("secret.js"),
        victimRead: () => reads(victim + "echo?read", {credentials: "include"}),
        victimCached: () => reads(victim + "style.css", {cache: "force-cache"}),
        victimPost: () => reads(victim + "echo?post", {method: "POST", mode: "no-cors", credentials: "include"}),
        victimScript: async () => await loads("script", victim + "secret.js") && window.stolen,
        victimSocket: () => opens(victim + "socket?hostile"),
        victimFrame: async () => { await loads("iframe", victim) },
    }
    const got = []
    for (const [name, attempt] of Object.entries(attempts)) {
        try { if (await attempt()) got.push(name) } catch {}
    }
    return got
}"""


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("previews are opened in Chromium, which is not on PATH")
    with sync_playwright() as playwright:
        opened = playwright.chromium.launch(executable_path=CHROMIUM, args=[*NO_NETWORK, LOOPBACK_ONLY])
        expect.set_options(timeout=TIMEOUT_MS)
        yield opened
        opened.close()


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 760, "height": 260})
    context.set_default_timeout(TIMEOUT_MS)
    yield context.new_page()
    context.close()


@pytest.fixture(scope="module")
def apps(gateway):
    with gateway.sandbox() as hostile, gateway.sandbox() as victim:
        yield SimpleNamespace(hostile=start_in(hostile), victim=start_in(victim))


def under(domain, link):
    return link.url.replace(".localhost:", f".{domain}:")


def assert_works(frame, origin):
    expect(frame.locator("#fetched")).to_have_text(f"fetch: PUT as {origin}")
    expect(frame.locator("#socket")).to_have_text("WebSocket: HELLO")
    expect(frame.locator("body")).to_have_css("background-color", "rgb(230, 240, 255)")


def seen_by(gateway, box):
    return gateway.http.get(f"/v1/sandboxes/{box.id}/ports/{PORT}/state").json()["seen"]


def headers_at(page, url):
    return page.goto(f"{url}echo").json()["headers"]


@pytest.mark.parametrize("domain", DOMAINS)
def test_an_app_works_on_its_own_origin_and_gets_nothing_of_the_gateway_or_a_neighbour(gateway, apps, page, domain):
    page.goto(f"{gateway.url}/healthz")
    page.evaluate(f"localStorage.token = '{TOKEN}'; document.cookie = 'lab={TOKEN}'")
    page.goto(under(domain, apps.victim.ports.link(PORT)))
    assert_works(page, (victim := page.url).rstrip("/"))
    if picture := os.environ.get("PREVIEW_SCREENSHOT"):
        page.screenshot(path=picture)

    # A login, as apps do it: a cookie, and a redirect to the address that the server believes it has.
    page.goto(under(domain, apps.hostile.ports.link(PORT)))
    hostile = page.url
    assert "fcl" not in hostile + page.evaluate("JSON.stringify(performance.getEntries())")
    reply = [["Set-Cookie", f"session=1; Domain={domain}"], ["Location", f"http://localhost:{PORT}/"]]
    page.goto(f"{hostile}echo?{urlencode({'status': 302, 'reply': json.dumps(reply)})}")
    assert page.url == hostile

    before = len(seen_by(gateway, apps.victim))
    targets = {"gateway": gateway.url, "kernel": apps.victim.info().kernel_id, "victim": victim}
    assert page.evaluate(ATTEMPTS, targets) == []
    assert seen_by(gateway, apps.victim)[before:] == []
    assert not any(frame.locator("#fetched").count() for frame in page.main_frame.child_frames)
    # The same attempts succeed where they should.
    got = page.evaluate(ATTEMPTS, {**targets, "victim": hostile})
    assert got == ["victimRead", "victimCached", "victimPost", "victimScript", "victimSocket"]
    expect(page.frame_locator("iframe").last.locator("#fetched")).to_be_attached()
    assert (headers_at(page, hostile)["cookie"], headers_at(page, victim).get("cookie")) == ("session=1", None)


def test_a_page_under_the_gateways_address_has_an_opaque_origin(gateway, apps, page):
    page.goto(f"{gateway.url}/healthz")
    page.evaluate(f"localStorage.token = '{TOKEN}'; document.cookie = 'lab={TOKEN}'")
    page.goto(apps.victim.ports.link(PORT).url)
    victim, direct = page.url, apps.hostile.ports.link(PORT).direct_url
    assert_works(page, victim.rstrip("/"))
    page.goto(f"{direct}relative")
    assert_works(page, "null")
    before = len(seen_by(gateway, apps.victim))
    targets = {"gateway": gateway.url, "kernel": apps.victim.info().kernel_id, "victim": victim}
    assert page.evaluate(ATTEMPTS, targets) == []
    assert seen_by(gateway, apps.victim)[before:] == []
    assert not {"cookie", "referer"} & headers_at(page, direct).keys()
    # As behind a reverse proxy that adds the token to every request.
    page.set_extra_http_headers({"Authorization": f"Bearer {TOKEN}"})
    page.goto(f"{gateway.url}/v1/sandboxes/{apps.hostile.id}/ports/{PORT}/style.css")
    assert page.evaluate("window.origin") == "null"


def test_only_the_named_page_may_frame_a_preview(apps, page, tmp_path):
    with serving(Web, directory=tmp_path) as site:
        link = apps.victim.ports.link(PORT, embed_in=f"http://{site.place}")
        (tmp_path / "index.html").write_text(f'<iframe src="{link.url}"></iframe>')
        page.goto(f"http://{site.place}/")
        assert_works(page.frame_locator("iframe"), link.url.partition("/?")[0])
        page.goto(f"http://other.localhost:{site.port}/")
        (frame,) = page.main_frame.child_frames
        assert frame.url.startswith("chrome-error:")
