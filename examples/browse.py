"""Open a page in a sandboxed Chromium, click a button, and bring back a screenshot and the page's first table.

    sudo .venv/bin/firecell image build browser
    sudo .venv/bin/python examples/browse.py https://example.com/sales "Show sales"

The sandbox may reach the page's host and no other.
"""

import base64
import sys
from pathlib import Path
from urllib.parse import urlsplit

from firecell import Sandbox

# A kernel has a running event loop, so it takes Playwright's async API.
BROWSE = """
import os
import pandas as pd
from IPython.display import Image
from playwright.async_api import async_playwright

async with async_playwright() as playwright:
    browser = await playwright.chromium.launch()
    page = await browser.new_page(viewport={"width": 640, "height": 360})
    await page.goto(os.environ["PAGE"])
    await page.get_by_role("button", name=os.environ["BUTTON"]).click()
    table = page.locator("table").first
    await table.wait_for()
    header, *rows = await table.evaluate("table => [...table.rows].map(row => [...row.cells].map(c => c.innerText))")
    display(Image(await page.screenshot()))
    await browser.close()

pd.DataFrame(rows, columns=header)
"""


def main(url: str, button: str) -> None:
    network = {"allow": [urlsplit(url).netloc]}
    with Sandbox(image="browser", network=network, env={"PAGE": url, "BUTTON": button}) as box:
        run = box.run(BROWSE)
    if run.error:
        sys.exit(f"{run.error.name}: {run.error.message}")
    picture, scraped = run.results
    Path("screenshot.png").write_bytes(base64.b64decode(picture.mime["image/png"]))
    print(scraped.table.to_pandas().to_csv(index=False), end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
