// The page's state and event handlers. Only Run and "Run the sample" start a run. Any change of
// an input or of the task cancels the run and removes its result.
import { decodeImage } from "./codec.js";
import { fetchBytes } from "./download.js";
import { resampleImage } from "./image.js";
import { compileModel, loadManifest } from "./model.js";
import { preparePair } from "./pair.js";
import { restoreImage } from "./restore.js";
import { drawThumbnail, hideResult, showResult } from "./viewer.js";

const BACKEND_NAMES = { webgpu: "WebGPU", wasm: "WebAssembly" };
const INPUT_NAMES = ["target", "guide"];
const INPUT_LABELS = {
  spectral: { target: "Low-resolution band", guide: "Guide: sharp photo" },
  depth: { target: "Depth map", guide: "Guide: sharp photo" },
  denoise: { target: "Noisy photo, no flash", guide: "Guide: flash photo" },
};
const $ = (id) => document.getElementById(id);
const inputs = {}; // By input name: { fileName, image: a promise, isSample }, or undefined.
let activeRun = null; // The AbortController of the run in progress.

function setStatus(text, level = "") {
  Object.assign($("status"), { textContent: text, className: level });
}

/** Buttons get aria-disabled, because a disabled one would lose the keyboard focus. */
function setActiveRun(controller) {
  activeRun = controller;
  $("run").ariaDisabled = !!controller;
  $("cancel").ariaDisabled = $("progress").hidden = !controller;
  $("progress").removeAttribute("value");
}

function resetRun(status = "") {
  activeRun?.abort();
  setActiveRun(null);
  if (document.activeElement === $("run-anyway") || $("result").contains(document.activeElement)) $("run").focus();
  $("run-anyway").hidden = true;
  hideResult();
  setStatus(status);
}

async function setInput(name, input) {
  resetRun();
  inputs[name] = input;
  const [caption, thumbnail] = ["span", "canvas"].map((selector) => $(name).querySelector(selector));
  caption.textContent = input?.fileName ?? "Drop or choose a file";
  thumbnail.hidden = true;
  if (!input) return;
  try {
    const image = await input.image;
    if (inputs[name] !== input) return;
    drawThumbnail(thumbnail, image);
    thumbnail.hidden = false;
  } catch (error) {
    if (inputs[name] === input) setStatus(error.message, "problem");
  }
}

async function restoreInputs(task, ignoreWarning, signal) {
  /** Yields so that the browser can repaint and handle Cancel. */
  async function checkCancellation() {
    await new Promise((resolve) => setTimeout(resolve, 20));
    signal.throwIfAborted();
  }
  const missingName = INPUT_NAMES.find((name) => !inputs[name]);
  if (missingName) throw new Error(`Choose a file for "${INPUT_LABELS[task][missingName]}" first.`);
  setStatus("Checking the images…");
  const [target, guide] = await Promise.all(INPUT_NAMES.map((name) => inputs[name].image));
  const manifest = await loadManifest(`${task}.json`);
  await checkCancellation();
  const pair = preparePair(target, guide, manifest);
  if (pair.warning && !ignoreWarning) {
    $("run-anyway").hidden = false;
    return setStatus(pair.warning, "warning");
  }
  setStatus("Loading the model…");
  const model = await compileModel(`${task}.tflite`);
  signal.throwIfAborted();
  const backend = BACKEND_NAMES[model.options.accelerator];
  setStatus(`Restoring on ${backend}…`);
  const start = performance.now();
  const output = await restoreImage(model, manifest, pair.target, pair.guide, async (fraction) => {
    if (!signal.aborted) $("progress").value = fraction;
    await checkCancellation();
  });
  await checkCancellation();
  const result = resampleImage(output, pair.outputSize);
  showResult(target, guide, result);
  const summary = `${result.width}x${result.height} pixels on ${backend} in ${((performance.now() - start) / 1000).toFixed(1)}\u00a0s.`;
  if (pair.warning) setStatus(`Unreliable result: ${summary} ${pair.warning}`, "warning");
  else setStatus(`Restored ${summary}`);
}

async function startRun({ ignoreWarning = false } = {}) {
  if (activeRun) return;
  resetRun();
  setActiveRun(new AbortController());
  const { signal } = activeRun;
  await restoreInputs($("job").value, ignoreWarning, signal).catch((error) => signal.aborted || setStatus(error.message, "problem"));
  if (!signal.aborted) setActiveRun(null);
}

const readFile = (file) => ({ fileName: file.name, image: decodeImage(file) });

function runSample() {
  for (const name of INPUT_NAMES) {
    const fileName = `${$("job").value}-${name}.png`;
    const image = fetchBytes(fileName).then((bytes) => decodeImage(new File([bytes], fileName)));
    setInput(name, { fileName, image, isSample: true });
  }
  startRun();
}

function swapInputs() {
  const { target, guide } = inputs;
  setInput("target", guide);
  setInput("guide", target);
}

function updateTask() {
  resetRun();
  for (const name of INPUT_NAMES) {
    $(name).querySelector("b").textContent = INPUT_LABELS[$("job").value][name];
    if (inputs[name]?.isSample) setInput(name, undefined);
  }
}

/** One file goes to the field under the pointer. Of two files, the narrower is the target. */
async function dropFiles(event) {
  event.preventDefault();
  const [first, second] = [...event.dataTransfer.files].slice(0, 2).map(readFile);
  if (!first) return;
  if (!second) return setInput(event.target.closest(".drop")?.id ?? (inputs.target ? "guide" : "target"), first);
  setInput("target", first);
  setInput("guide", second);
  const [target, guide] = await Promise.all([first.image, second.image]).catch(() => []); // setInput reports errors.
  if (inputs.target === first && inputs.guide === second && target?.width > guide?.width) swapInputs();
}

for (const name of INPUT_NAMES) {
  $(name).onchange = ({ target: picker }) => {
    if (picker.files.length) setInput(name, readFile(picker.files[0]));
    picker.value = ""; // Otherwise choosing the same path again fires no change event.
  };
}
document.ondragover = (event) => event.preventDefault();
document.ondrop = dropFiles;
$("job").onchange = updateTask;
$("sample").onclick = runSample;
$("swap").onclick = swapInputs;
$("run").onclick = () => startRun();
$("run-anyway").onclick = () => startRun({ ignoreWarning: true });
$("cancel").onclick = () => activeRun && resetRun("Canceled.");
$("clear").onclick = () => INPUT_NAMES.forEach((name) => setInput(name, undefined));
updateTask();
