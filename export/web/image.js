// Operations on images. An image is { width, height, channelCount, whiteLevel, data }, where `data`
// is a typed array of interleaved channels and `whiteLevel` is the value of white.

export const MAX_PIXEL_COUNT = 2 ** 24;

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** Returns a zero-filled image with the properties of `template`, except those in `overrides`. */
export function createImage(template, overrides, ArrayType = template.data.constructor) {
  const image = { ...template, ...overrides };
  return { ...image, data: new ArrayType(image.width * image.height * image.channelCount) };
}

/** Returns the mean of the channels as a single-channel image. */
export function averageChannels(image, ArrayType) {
  const { data, channelCount } = image;
  const result = createImage(image, { channelCount: 1 }, ArrayType);
  for (let index = 0; index < result.data.length; index++) {
    let sum = 0;
    for (let c = 0; c < channelCount; c++) sum += data[index * channelCount + c];
    result.data[index] = sum / channelCount;
  }
  return result;
}

/** Returns the values at two `percentiles`, or the full range if those are equal. Null selects black and white. */
export function estimateValueRange(image, percentiles) {
  if (!percentiles) return [0, image.whiteLevel];
  const sorted = image.data.toSorted();
  const [low, high] = percentiles.map((p) => sorted[Math.round((p / 100) * (sorted.length - 1))]);
  return low < high ? [low, high] : [sorted[0], Math.max(sorted.at(-1), sorted[0] + 1)];
}

/** Converts a float to an element of `data`. Uint8ClampedArray and Float32Array convert on assignment. */
export const saturateCast = (value, data) => (data instanceof Uint16Array ? clamp(Math.round(value), 0, 65535) : value);

function evaluateCubicKernel(distance) {
  const x = Math.abs(distance);
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

/** Resamples each row to `length` pixels that are `step` input pixels apart, and transposes the result. */
function resampleRows(image, length, step) {
  const { width, height, channelCount, data } = image;
  const result = createImage(image, { width: height, height: length });
  const kernelScale = Math.max(step, 1); // A wider kernel prevents aliasing.
  for (let x = 0; x < length; x++) {
    const center = (x + 0.5) * step - 0.5;
    const [offsets, weights] = [[], []];
    for (let tap = Math.ceil(center - 2 * kernelScale); tap <= center + 2 * kernelScale; tap++) {
      const weight = evaluateCubicKernel((tap - center) / kernelScale);
      if (weight === 0) continue;
      offsets.push(clamp(tap, 0, width - 1) * channelCount);
      weights.push(weight);
    }
    const weightSum = weights.reduce((sum, weight) => sum + weight);
    for (let y = 0, index = x * height * channelCount; y < height; y++) {
      for (let c = 0; c < channelCount; c++) {
        let sum = 0;
        for (let k = 0; k < weights.length; k++) sum += weights[k] * data[y * width * channelCount + offsets[k] + c];
        result.data[index++] = saturateCast(sum / weightSum, result.data);
      }
    }
  }
  return result;
}

/** Bicubic resampling. `steps` is the (x, y) size of an output pixel in input pixels; by default the extents match. */
export function resampleImage(image, { width, height }, steps = [image.width / width, image.height / height]) {
  if (width === image.width && height === image.height && steps.every((step) => step === 1)) return image;
  return resampleRows(resampleRows(image, width, steps[0]), height, steps[1]);
}
