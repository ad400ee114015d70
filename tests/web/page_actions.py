"""User actions on the web page."""

import imagecodecs
from playwright.sync_api import expect

INFERENCE_TIMEOUT_MS = 900_000  # SwiftShader takes minutes for the larger models.


def choose_images(page, task, target, guide):
    page.select_option("#job", task)
    page.set_input_files("#target input", target)
    page.set_input_files("#guide input", guide)


def wait_for_status(page):
    """Wait until no run is in progress, and return the status message."""
    expect(page.locator("#progress")).to_be_hidden(timeout=INFERENCE_TIMEOUT_MS)
    return page.text_content("#status")


def run_images(page, task, target, guide):
    """Run the page on two files, and return its status message."""
    choose_images(page, task, target, guide)
    page.click("#run")
    return wait_for_status(page)


def download_result(page):
    with page.expect_download() as download:
        page.click("#save")
    return imagecodecs.png_decode(download.value.path().read_bytes())
