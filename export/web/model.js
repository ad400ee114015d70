// Loading and running an export with LiteRT.js.
import { getWebGpuDevice, loadAndCompile, loadLiteRt, Tensor } from "@litertjs/core";
import { fetchBytes } from "./download.js";

/** Caches the promises of an async function by its argument. A rejected one is evicted, so the next call retries. */
function memoizeAsync(load) {
  const cache = new Map();
  return (key) => {
    if (!cache.has(key)) cache.set(key, load(key)).get(key).catch(() => cache.delete(key));
    return cache.get(key);
  };
}

const loadRuntime = memoizeAsync(() =>
  loadLiteRt("./node_modules/@litertjs/core/wasm/").catch((cause) => {
    throw new Error("Could not download or start LiteRT.js. Check the connection and try again.", { cause });
  }),
);

/** Compiles an export for WebGPU, and falls back to WebAssembly if that is unavailable or fails. */
export const compileModel = memoizeAsync(async (url) => {
  const [bytes] = await Promise.all([fetchBytes(url), loadRuntime()]);
  const compileForCpu = () =>
    loadAndCompile(bytes, { accelerator: "wasm" }).catch((cause) => {
      throw new Error(`Could not compile ${url}. The download may be corrupt: try again.`, { cause });
    });
  if (!getWebGpuDevice()) return compileForCpu();
  return loadAndCompile(bytes, { accelerator: "webgpu", gpuOptions: { precision: "fp32" } }).catch(compileForCpu);
});

export const loadManifest = memoizeAsync(async (url) => {
  const text = new TextDecoder().decode(await fetchBytes(url));
  return Promise.try(JSON.parse, text).catch((cause) => {
    throw new Error(`Could not parse ${url}. The download may be corrupt: try again.`, { cause });
  });
});

/** Runs a model on Float32Arrays by name, and returns its one output. */
export async function runModel(model, arrays) {
  const inputs = {};
  for (const { name, shape } of model.getInputDetails()) inputs[name] = new Tensor(arrays[name], shape);
  const [output] = Object.values(await model.run(inputs));
  const values = (await output.data()).slice();
  for (const tensor of [output, ...Object.values(inputs)]) tensor.delete();
  return values;
}
