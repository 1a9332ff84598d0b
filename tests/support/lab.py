"""Drives a real JupyterLab, on loopback, in Chromium."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
CELLS = "[...jupyterapp.shell.currentWidget.content.model.cells].filter(cell => cell.type == 'code')"
KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"


@contextmanager
def _server(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    options = {
        "ServerApp.ip": "127.0.0.1",
        "ServerApp.port": port,
        "ServerApp.allow_root": os.geteuid() == 0,
        "IdentityProvider.token": token,
        "LabApp.expose_app_in_browser": True,
        "LabApp.news_url": "None",
        "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "LabApp.extension_manager": "readonly",
    }
    private = {f"JUPYTER_{name}_DIR": str(folder / ".jupyter") for name in ("CONFIG", "RUNTIME", "DATA")}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", *(f"--{k}={v}" for k, v in options.items())]
    with (folder / ".log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=os.environ | private, stdout=log, stderr=log)
    try:
        while True:
            assert server.poll() is None, (folder / ".log").read_text()
            with socket.socket() as knock:
                if knock.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/lab/tree/{{}}?token={token}"
    finally:
        server.terminate()
        server.wait()


def _await_kernel(page):
    """A widget that is made before the page listens for widgets is never shown."""
    page.wait_for_function(f"{KERNEL}?.status == 'idle' && 'jupyter.widget' in {KERNEL}._targetRegistry")


def command(page, name, **arguments):
    """Returns at once."""
    page.evaluate("([name, given]) => { jupyterapp.commands.execute(name, given) }", [name, arguments])


def run_cell(page, index):
    page.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {index}")
    command(page, "notebook:run-cell")


def run_instead(page, index, code):
    """Once the kernel has answered: it drops what is queued behind a cell that fails."""
    while page.evaluate(f"async () => (await {KERNEL}.requestExecute({{code: ''}}).done).content.status") != "ok":
        pass
    change = "([index, code]) => jupyterapp.shell.currentWidget.model.cells.get(index).sharedModel.setSource(code)"
    page.evaluate(change, [index, code])
    run_cell(page, index)


def stall_while_widgets_load(page):
    """As a busy computer does: at the first chart's module, which follows plotly's, for longer than anywidget waits."""
    page.evaluate("""() => {
        const usual = URL.createObjectURL;
        URL.createObjectURL = (blob) => {
            URL.createObjectURL = (next) => {
                for (const end = Date.now() + 2200; Date.now() < end; );
                return (URL.createObjectURL = usual)(next);
            };
            return usual(blob);
        };
    }""")


def run_all(page):
    command(page, "notebook:clear-all-cell-outputs")
    command(page, "notebook:run-all-cells")
    page.wait_for_function(f"{CELLS}.every(cell => cell.executionCount)", timeout=900_000)
    page.locator(".jp-Cell").first.scroll_into_view_if_needed()


def save_and_reload(page):
    page.evaluate("jupyterapp.commands.execute('docmanager:save').then(() => null)")
    page.reload()
    _await_kernel(page)


def in_kernel(page, code):
    """Its error, or None."""
    ask = f"async code => (await {KERNEL}.requestExecute({{code}}).done).content"
    return page.evaluate(ask, code).get("evalue")


@contextmanager
def opened(name, folder, height=1400, width=1280):
    """A page on the notebook in the folder, or on a copy of the one that ships."""
    from playwright.sync_api import sync_playwright

    if not (folder / name).exists():
        shutil.copy(NOTEBOOKS / name, folder)
    with _server(folder) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(120_000)
        page.goto(address.format(name))
        _await_kernel(page)
        yield page
        browser.close()
