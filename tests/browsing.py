"""Fixtures for tests of the built site. A test that uses one is marked ``site``."""

import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading

import pytest
from support import HTML, ROOT

NOT_INSTALLED = "matplotlib", "numpy", "torch", "transformers"  # by `make html`
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def end_headers(self):
        self.send_header("Cache-Control", "max-age=3600")  # for the theme's scripts
        super().end_headers()


def find_chromium():
    names = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    return next(filter(None, map(shutil.which, names)), None)


def pytest_itemcollected(item):
    if "site" in item.fixturenames:
        item.add_marker(pytest.mark.site)
        item.add_marker(pytest.mark.xdist_group("site"))  # so one worker builds it


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The address of the site, built once without torch, and served on loopback."""
    stubs = tmp_path_factory.mktemp("absent")
    for name in NOT_INSTALLED:
        (stubs / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    env = os.environ | {"PYTHONPATH": str(stubs)}
    command = ["make", "html", f"PYTHON={sys.executable}"]
    subprocess.run(command, cwd=ROOT, env=env, check=True)
    handler = functools.partial(QuietHandler, directory=HTML)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


# Playwright keeps an event loop running in this thread, so it ends with each module.
@pytest.fixture(scope="module")
def browser(site, unless):
    from playwright.sync_api import sync_playwright

    path = find_chromium()
    unless(not path and "no Chromium on PATH, and CHROMIUM names none")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[LOOPBACK_ONLY])


@pytest.fixture
def page(browser, site):
    """A tab that fails its test on a script error, a 404, or a request elsewhere."""
    tab, problems = browser.new_page(base_url=site), []
    tab.on("request", lambda r: r.url.startswith(site) or problems.append(r.url))
    tab.on("pageerror", problems.append)
    tab.on("response", lambda r: r.status >= 400 and problems.append(r.url))
    yield tab
    tab.close()
    assert not problems
