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


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


def find_chromium():
    names = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    return next(filter(None, map(shutil.which, names)), None)


def pytest_itemcollected(item):
    if "site" in item.fixturenames:
        item.add_marker(pytest.mark.site)
        item.add_marker(pytest.mark.xdist_group("site"))  # so one worker builds it


@pytest.fixture(scope="session")
def site():
    """The address of the site, built once and served on loopback."""
    subprocess.run(["make", "html", f"PYTHON={sys.executable}"], cwd=ROOT, check=True)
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
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser, site):
    """A tab that fails its test on a script error, a 404, or a request elsewhere."""
    tab, problems = browser.new_page(base_url=site), []

    def block(route):
        problems.append(route.request.url)
        route.abort()

    tab.route(lambda url: not url.startswith(site), block)
    tab.on("pageerror", problems.append)
    tab.on("response", lambda r: r.status >= 400 and problems.append(r.url))
    yield tab
    tab.close()
    assert not problems
