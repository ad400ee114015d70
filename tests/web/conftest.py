"""One site and one headless Chromium for all browser tests: `make test-web`."""

import os
import runpy
import shutil
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

SERVE = runpy.run_path(str(Path(__file__).parents[2] / "export/web/serve.py"))
WEBGPU_FLAGS = [
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--enable-features=Vulkan",
]
TILE_SIZE = 288
TIMEOUT_MS = 60_000

expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="session")
def site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    SERVE["build_site"](directory, TILE_SIZE)
    return directory


@pytest.fixture(scope="session")
def base_url(site_directory):
    with SERVE["create_server"](site_directory, 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=chromium, args=WEBGPU_FLAGS)


def load_page(browser, url, backend):
    page = browser.new_page(has_touch=True)
    page.set_default_timeout(TIMEOUT_MS)
    if backend == "WebAssembly":
        page.add_init_script("delete Navigator.prototype.gpu")
    page.requests = []
    page.on("request", lambda request: page.requests.append(request))
    page.goto(url)
    return page


@pytest.fixture
def open_page(browser, base_url):
    """Return a function that opens a page which has loaded neither the runtime nor a model."""
    pages = []

    def open_page(backend):
        pages.append(load_page(browser, base_url, backend))
        return pages[-1]

    yield open_page
    for page in pages:
        page.close()


@pytest.fixture(scope="session")
def shared_page(browser, base_url):
    return load_page(browser, base_url, "WebAssembly")


@pytest.fixture
def page(shared_page):
    """A cleared page on WebAssembly that keeps its compiled models between tests."""
    shared_page.set_viewport_size({"width": 1280, "height": 720})
    shared_page.click("#clear")
    shared_page.select_option("#job", "spectral")
    errors = []
    shared_page.on("pageerror", record_error := lambda error: errors.append(error))
    yield shared_page
    shared_page.remove_listener("pageerror", record_error)
    assert not errors
