"""The web page's errors and warnings for invalid inputs and failed downloads."""

import re

import numpy as np
import pytest
from page_actions import choose_images, run_images, wait_for_status
from playwright.sync_api import expect
from skimage import data


@pytest.fixture
def noisy(photo):
    return np.uint8(np.random.default_rng(0).normal(0.7 * photo, 15).clip(0, 255))


def test_invalid_pair_shows_error_message(page, save_image, photo, tmp_path):
    band, guide = photo[::4, ::4, 0].clip(1), save_image("guide.png", photo)
    (tmp_path / "<b>notes.png").write_text("no image")
    truncated = save_image("truncated.png", np.uint16(band))
    truncated.write_bytes(truncated.read_bytes()[:-100])
    for task, target, message in [
        ("spectral", save_image("square.png", band[:, :48]), "aspect ratios differ"),
        ("spectral", save_image("large.png", band.repeat(8, 0).repeat(8, 1)), "swap them"),
        ("spectral", save_image("rgb.png", photo[::4, ::4]), "single grayscale band"),
        ("depth", save_image("nodata.png", band * (band > 50)), "nodata"),
        ("depth", save_image("nodata16.png", np.uint16(band) * (band > 50)), "nodata"),
        ("depth", truncated, "truncated.png is not an image"),
        ("denoise", tmp_path / "<b>notes.png", "<b>notes.png is not an image"),
    ]:
        assert message in run_images(page, task, target, guide)
        expect(page.locator("#status.problem")).to_be_visible()
        expect(page.locator("#target span")).to_have_text(target.name)
        expect(page.locator("#run-anyway")).to_be_hidden()


def test_denoise_task_asks_for_flash_photo(page):
    page.select_option("#job", "denoise")
    assert "flash photo" in page.inner_text("#guide")
    assert "no flash" in page.inner_text("#target")


def test_swapped_denoise_pair_is_flagged_until_swapped_back(page, photo, noisy, save_image):
    paths = save_image("flash.png", photo), save_image("noisy.png", noisy)
    assert "may be swapped" in run_images(page, "denoise", *paths)
    expect(page.locator("#result")).to_be_hidden()
    page.click("#swap")
    expect(page.locator("#target span")).to_have_text("noisy.png")
    page.click("#run")
    assert wait_for_status(page).startswith("Restored")


@pytest.mark.parametrize(("task", "axis"), [("spectral", 0), ("depth", 1), ("denoise", 1)])
def test_offset_of_6_pixels_is_flagged(task, axis, page, photo, noisy, pair, save_image):
    target = save_image("noisy.png", noisy) if task == "denoise" else pair[0]
    guide = save_image("shifted.png", np.roll(photo, 6, axis))
    assert "out of register by about 6 px" in run_images(page, task, target, guide)
    expect(page.locator("#result")).to_be_hidden()


def test_offset_of_1_pixel_is_accepted(page, photo, pair, save_image):
    guide = save_image("shifted.png", np.roll(photo, 1, 1))
    assert run_images(page, "spectral", pair[0], guide).startswith("Restored")


def test_guide_of_another_scene_runs_only_on_request_and_is_not_called_restored(
    page, pair, save_image
):
    guide = save_image("coffee.png", data.coffee()[100:292, 150:406])
    assert "different scenes" in run_images(page, "spectral", pair[0], guide)
    expect(page.locator("#result")).to_be_hidden()
    page.press("#run-anyway", "Enter")
    assert re.match("Unreliable result.*different scenes", wait_for_status(page))
    expect(page.locator("#result")).to_be_visible()
    expect(page.locator("#run")).to_be_focused()


FAILURES = {
    "network error": lambda route: route.abort(),
    "HTTP 404": lambda route: route.fulfill(status=404, body="Not found"),
    "corrupt": lambda route: route.fulfill(body="<!doctype html>"),
}


@pytest.mark.parametrize("failure", ["network error", "HTTP 404"])
def test_failed_sample_download_is_reported(failure, page):
    with page.route("**/spectral-guide.png", FAILURES[failure]):
        page.click("#sample")
        assert f"Could not download spectral-guide.png ({failure})" in wait_for_status(page)


def test_failed_model_download_is_reported_and_retried(open_page, pair):
    page = open_page("WebAssembly")
    choose_images(page, "spectral", *pair)
    for pattern, failure, message in [
        ("spectral.json", "HTTP 404", "Could not download spectral.json (HTTP 404)"),
        ("spectral.json", "corrupt", "Could not parse spectral.json"),
        ("*.wasm", "network error", "Could not download or start LiteRT.js"),
        ("spectral.tflite", "corrupt", "Could not compile spectral.tflite"),
        ("spectral.tflite", "network error", "Could not download spectral.tflite (network error)"),
    ]:
        with page.route(f"**/{pattern}", FAILURES[failure]):
            page.click("#run")
            assert message in wait_for_status(page)
    page.click("#run")
    assert wait_for_status(page).startswith("Restored")


def test_failed_script_download_is_reported(open_page):
    page = open_page("WebAssembly")
    page.route("**/core/dist/index.js", FAILURES["network error"])
    page.reload()
    expect(page.locator("#status.problem")).to_contain_text("Could not download the scripts")
