"""The web page's buttons, focus, divider and layout."""

import io

import numpy as np
import pytest
from page_actions import download_result, run_images, wait_for_status
from PIL import Image
from playwright.sync_api import expect

# Clicks a button before the first tile, and records every status message from then on.
CLICK_DURING_RUN = """(selector) => {
  const status = document.querySelector("#status");
  window.statusObserver?.disconnect();
  window.messages = [];
  window.statusObserver = new MutationObserver(() => {
    if (messages.length) messages.push(status.textContent);
    else if (status.textContent.startsWith("Restoring")) {
      messages.push(status.textContent);
      document.querySelector(selector).click();
    }
  });
  statusObserver.observe(status, { childList: true });
}"""
DROP_FILES = """(files) => {
  const dataTransfer = new DataTransfer();
  for (const [name, bytes] of files) {
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  }
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


def assert_idle_without_result(page):
    assert page.is_hidden("#progress")
    assert page.is_hidden("#result")
    assert page.get_attribute("#save", "href") is None
    assert "Restor" not in page.text_content("#status")


def capture_element(page, selector):
    return np.asarray(Image.open(io.BytesIO(page.locator(selector).screenshot())).convert("RGB"))


def test_choosing_same_path_again_reads_new_content(page, pair, low_resolution, save_image):
    run_images(page, "spectral", *pair)
    first_mean = download_result(page).mean()
    page.set_input_files("#target input", save_image(pair[0].name, np.uint8(low_resolution * 128)))
    page.click("#run")
    wait_for_status(page)
    assert download_result(page).mean() == pytest.approx(first_mean / 2, abs=2)


def test_new_image_removes_result_and_does_not_run(page, pair, low_resolution, save_image):
    assert run_images(page, "spectral", *pair).startswith("Restored")
    page.set_input_files("#target input", save_image("new.png", np.uint8(low_resolution * 128)))
    assert_idle_without_result(page)


def test_task_change_removes_result_and_does_not_run(page, pair):
    assert run_images(page, "spectral", *pair).startswith("Restored")
    page.select_option("#job", "depth")
    assert_idle_without_result(page)
    expect(page.locator("#target span")).to_have_text("band.png")


def test_clear_removes_inputs_and_result(page, pair):
    assert run_images(page, "spectral", *pair).startswith("Restored")
    page.click("#clear")
    assert_idle_without_result(page)
    expect(page.locator(".drop canvas:visible")).to_have_count(0)
    page.click("#run")
    assert wait_for_status(page).startswith("Choose a file")


@pytest.mark.parametrize(("button", "expected_status"), [("#cancel", "Canceled."), ("#swap", "")])
def test_interrupted_run_never_shows_its_result(button, expected_status, page, pair):
    page.evaluate(CLICK_DURING_RUN, button)
    assert run_images(page, "spectral", *pair) == expected_status
    assert_idle_without_result(page)
    # A run that had continued would finish before this one.
    assert run_images(page, "spectral", *pair).startswith("Restored")
    assert sum(message.startswith("Restored") for message in page.evaluate("messages")) == 1


def test_dropped_files_are_ordered_by_size_and_do_not_run(page, pair):
    page.evaluate(DROP_FILES, [[path.name, list(path.read_bytes())] for path in reversed(pair)])
    expect(page.locator(".drop span")).to_have_text(["band.png", "photo.png"])
    assert_idle_without_result(page)


def test_focus_stays_on_button_that_started_run(page):
    for button in ("#sample", "#run"):
        page.press(button, "Enter")
        expect(page.locator("#result")).to_be_visible()
        expect(page.locator(button)).to_be_focused()


def test_divider_follows_mouse_touch_and_keyboard(page, pair):
    run_images(page, "spectral", *pair)
    box = page.locator("#compare").bounding_box()
    y = box["y"] + 100
    page.mouse.move(box["x"] + 0.5 * box["width"], y)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.2 * box["width"], y)
    page.mouse.up()
    page.mouse.move(box["x"] + 0.9 * box["width"], y)
    expect(page.locator("#slider")).to_have_value("20")
    expect(page.locator("#before")).to_have_css("clip-path", "inset(0px 80% 0px 0px)")
    page.touchscreen.tap(box["x"] + 0.7 * box["width"], y)
    page.press("#slider", "ArrowRight")
    expect(page.locator("#before")).to_have_css("clip-path", "inset(0px 29% 0px 0px)")


def test_guide_is_shown_as_thumbnail_and_beside_result(page, pair):
    def measure_chroma(selector):
        return np.ptp(capture_element(page, selector), axis=-1).mean()

    run_images(page, "spectral", *pair)
    assert measure_chroma("#guide") > 3
    page.fill("#slider", "50")
    assert measure_chroma("#compare") < 1
    page.select_option("#reference", "guide")
    assert measure_chroma("#compare") > 5
    page.select_option("#reference", "target")


@pytest.mark.parametrize(("width", "height"), [(360, 640), (1280, 720)])
def test_save_is_in_viewport_without_scrolling(width, height, page, pair):
    page.set_viewport_size({"width": width, "height": height})
    assert run_images(page, "spectral", *pair).startswith("Restored")
    page.evaluate("scrollTo(0, 0)")
    expect(page.locator("#save")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == width
