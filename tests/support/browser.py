"""JupyterLab on a gateway, and its notebook page in Chromium."""

import os
import re
import shutil
import subprocess
import sys

import httpx
from playwright.sync_api import expect

from support import TOKEN, wait_for

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
LAB_TOKEN = "lab-token"
TIMEOUT_MS = 60_000
NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


class Lab:
    """`jupyter lab --gateway-url`, with no setting or extension of ours."""

    def __init__(self, gateway, folder):
        self.root = folder / "notebooks"
        self.root.mkdir()
        settings = folder / "config/lab/user-settings/@jupyterlab/apputils-extension"
        settings.mkdir(parents=True)
        (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false", "checkForUpdates": false}')
        self.log = folder / "lab.log"
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "JUPYTER_CONFIG_DIR": str(folder / "config"),
            "JUPYTER_GATEWAY_AUTH_TOKEN": TOKEN,
            "JUPYTER_TOKEN": LAB_TOKEN,
        }
        options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
        command = [sys.executable, "-m", "jupyterlab", f"--gateway-url={gateway.url}", *options]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(command, env=environment, cwd=self.root, stdout=log, stderr=log)
        found = wait_for(lambda: re.search(r"http://127.0.0.1:([1-9]\d*)(?=/lab)", self.log.read_text()), 90)
        self.url, self.port = found[0], int(found[1])
        self.http = httpx.Client(base_url=self.url, params={"token": LAB_TOKEN}, timeout=60, trust_env=False)
        wait_for(self._answers)

    def _answers(self):
        try:
            return self.http.get("/api/status").is_success
        except httpx.ConnectError:
            return False

    def stop(self):
        self.http.close()
        self.process.terminate()
        self.process.wait(60)


class Notebook:
    def __init__(self, page):
        self.page = page
        self.panel = page.locator(".jp-NotebookPanel:visible")
        self.dialog = page.locator(".jp-Dialog")

    def command(self, name):
        """Run a JupyterLab command without waiting for it, since it may open a dialog."""
        self.page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)

    def wait_until_idle(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
        )

    def run(self, code):
        """Run code in the last cell, and return its output area."""
        cells = self.panel.locator(".jp-CodeCell")
        cell = cells.nth(cells.count() - 1)
        cell.locator(".cm-content").fill(code)
        self.page.keyboard.press("Shift+Enter")
        expect(cells.last.locator(".cm-content")).to_have_text("")
        return cell.locator(".jp-Cell-outputArea")

    def interrupt(self, output):
        self.command("notebook:interrupt-kernel")
        expect(output).to_contain_text("KeyboardInterrupt")
        # The traceback comes before the reply, and a cell that is sent in between is aborted, as in any kernel.
        expect(self.panel.locator(".jp-InputPrompt", has_text="*")).to_have_count(0)

    def clear(self):
        self.wait_until_idle()
        for name in ("notebook:select-all", "notebook:delete-cell"):
            self.page.evaluate("name => window.jupyterapp.commands.execute(name)", name)
        expect(self.panel.locator(".jp-CodeCell")).to_have_count(1)
        return self
