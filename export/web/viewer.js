// Display of images: thumbnails, and the result beside the input or the guide.
import { encodePng } from "./codec.js";
import { clamp, estimateValueRange, resampleImage } from "./image.js";

const THUMBNAIL_HEIGHT = 160; // In pixels.
const $ = (id) => document.getElementById(id);

/** A 16-bit band, such as depth in millimeters, may use little of its range, so it is stretched. */
function getDisplayRange(image) {
  return estimateValueRange(image, image.data instanceof Uint16Array && image.channelCount === 1 ? [0.2, 99.8] : null);
}

function drawImage(canvas, image, [low, high] = getDisplayRange(image)) {
  const { width, height, channelCount, data } = image;
  const pixels = new ImageData(width, height);
  const rgba = pixels.data.fill(255);
  for (let pixel = 0; pixel < width * height; pixel++) {
    for (let c = 0; c < 3; c++) {
      rgba[4 * pixel + c] = (255 * (data[pixel * channelCount + (c % channelCount)] - low)) / (high - low);
    }
  }
  Object.assign(canvas, { width, height }).getContext("2d").putImageData(pixels, 0, 0);
}

export function drawThumbnail(canvas, image) {
  const factor = Math.min(THUMBNAIL_HEIGHT / image.height, (2 * THUMBNAIL_HEIGHT) / image.width, 1);
  drawImage(canvas, resampleImage(image, { width: Math.ceil(factor * image.width), height: Math.ceil(factor * image.height) }));
}

export function hideResult() {
  $("result").hidden = true;
  URL.revokeObjectURL($("save").href);
  $("save").removeAttribute("href");
  $("save").ariaDisabled = true;
}

export function showResult(target, guide, result) {
  const displayRange = getDisplayRange(target);
  drawImage($("before"), resampleImage(target, result), displayRange);
  drawImage($("guide-view"), resampleImage(guide, result));
  drawImage($("after"), result, displayRange);
  $("compare").style.setProperty("--aspect-ratio", result.width / result.height);
  $("save").href = URL.createObjectURL(encodePng(result));
  $("save").ariaDisabled = $("result").hidden = false;
}

function updateDivider() {
  $("compare").style.setProperty("--split", `${$("slider").value}%`);
}

function updateReference() {
  $("guide-view").hidden = $("reference").value !== "guide";
  $("reference-label").textContent = $("guide-view").hidden ? "Before" : "Guide";
}

function dragDivider(event) {
  if (!$("compare").hasPointerCapture(event.pointerId)) return;
  const { left, width } = $("compare").getBoundingClientRect();
  $("slider").value = clamp((100 * (event.clientX - left)) / width, 0, 100);
  updateDivider();
}

$("compare").onpointerdown = (event) => {
  $("compare").setPointerCapture(event.pointerId);
  dragDivider(event);
};
$("compare").onpointermove = dragDivider;
$("slider").oninput = updateDivider;
$("reference").onchange = updateReference;
