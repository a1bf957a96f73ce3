"""The `browser` image. .ci/image-backends builds it, and runs this file."""

import os
import subprocess
import sys

import pytest
from PIL import Image

from firecell import Sandbox
from support import IMAGE_DATA_DIR, REPOSITORY
from support.image import why_not_built
from support.network import Web, serving

pytestmark = [
    pytest.mark.skipif(bool(why_not_built("browser")), reason=str(why_not_built("browser"))),
    pytest.mark.timeout(600),
]

PAGE = """<!doctype html><meta charset="utf-8"><body style="font: 24px sans-serif">
<button onclick="show()">Show sales</button>
<script>
async function show() {
    const rows = await (await fetch("sales.json")).json();
    const table = document.createElement("table");
    for (const cells of rows) {
        const row = table.insertRow();
        for (const cell of cells) row.insertCell().textContent = cell;
    }
    document.body.append(table);
    document.body.style.background = "rgb(200, 230, 255)";
}
</script>"""


def test_the_example_clicks_and_brings_back_a_screenshot_and_a_table(backend, tmp_path):
    (tmp_path / "index.html").write_text(PAGE)
    (tmp_path / "sales.json").write_text('[["region", "sold"], ["東京", 12], ["ताज", 7], ["Zürich", 3]]')
    with serving(Web, directory=tmp_path) as site:
        (tmp_path / "firecell.toml").write_text(f'[network]\nallow_private = ["{site.place}"]')
        settings = {"BACKEND": backend, "DATA_DIR": str(IMAGE_DATA_DIR), "CONFIG": "firecell.toml"}
        environment = os.environ | {f"FIRECELL_{name}": value for name, value in settings.items()}
        command = [sys.executable, REPOSITORY / "examples/browse.py", f"http://{site.place}/", "Show sales"]
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert printed == "region,sold\n東京,12\nताज,7\nZürich,3\n"
    with Image.open(tmp_path / "screenshot.png") as picture:
        assert (picture.size, picture.convert("RGB").getpixel((600, 300))) == ((640, 360), (200, 230, 255))


@pytest.mark.process_only
def test_chromium_started_by_hand_has_background_networking_off(backend, monkeypatch):
    monkeypatch.setenv("FIRECELL_DATA_DIR", str(IMAGE_DATA_DIR))
    with Sandbox(backend=backend, image="browser") as box:
        box.files.write("page.html", "<script>document.write(6 * 7)</script>")
        run = box.run("!chromium --headless --dump-dom --virtual-time-budget=5000 page.html 2> /dev/null")
        assert ("<body>42</body>" in run.stdout, run.network) == (True, [])
