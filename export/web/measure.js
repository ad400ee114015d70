// Statistics of single-channel float images: the offset between two, and the noise in one.
import { clamp, createImage } from "./image.js";

const SEARCH_RADIUS = 8; // In pixels.
const MARGIN = SEARCH_RADIUS + 2; // Pixels along each edge that some offset would move out of bounds.
const BLOCK_SIZE = 16; // In pixels.
const MAX_SAMPLE_COUNT = 2 ** 16;

/** Returns gradients with doubled angles and saturating lengths, which are invariant to a reversal of contrast. */
function computeOrientationField(image) {
  const { width, height, data } = image;
  const field = createImage(image, { channelCount: 2 }).data;
  let lengthSum = 0;
  for (let y = 1; y < height - 1; y++) {
    for (let index = y * width + 1; index < (y + 1) * width - 1; index++) {
      const [dx, dy] = [data[index + 1] - data[index - 1], data[index + width] - data[index - width]];
      field[2 * index] = dx * dx - dy * dy;
      field[2 * index + 1] = 2 * dx * dy;
      lengthSum += Math.sqrt(dx * dx + dy * dy);
    }
  }
  const saturationEnergy = (lengthSum / data.length) ** 2 + 1e-12;
  for (let index = 0; index < field.length; index += 2) {
    const divisor = Math.sqrt(field[index] ** 2 + field[index + 1] ** 2) + saturationEnergy;
    field[index] /= divisor;
    field[index + 1] /= divisor;
  }
  return field;
}

/** Returns a function from an offset (dx, dy) of `guide` to the normalized correlation of the images' edges. */
function createCorrelator(target, guide) {
  const { width, height } = target;
  const [first, second] = [target, guide].map(computeOrientationField);
  const stride = Math.ceil(Math.sqrt((width * height) / MAX_SAMPLE_COUNT));
  return (dx, dy) => {
    let [product, firstEnergy, secondEnergy] = [0, 0, 0];
    for (let y = MARGIN; y < height - MARGIN; y += stride) {
      for (let x = MARGIN; x < width - MARGIN; x += stride) {
        const i = 2 * (y * width + x);
        const j = i + 2 * (dy * width + dx);
        product += first[i] * second[j] + first[i + 1] * second[j + 1];
        firstEnergy += first[i] ** 2 + first[i + 1] ** 2;
        secondEnergy += second[j] ** 2 + second[j + 1] ** 2;
      }
    }
    return product / (Math.sqrt(firstEnergy * secondEnergy) + 1e-12);
  };
}

export const correlateEdges = (target, guide) => createCorrelator(target, guide)(0, 0);

/**
 * Searches for the translation that aligns two images of one size. Returns its length in pixels, how far
 * its correlation exceeds that of no offset (`gain`) and that of the median offset (`prominence`), and the
 * number of pixels in the compared region.
 */
export function estimateOffset(target, guide) {
  const correlate = createCorrelator(target, guide);
  const candidates = [];
  for (let dy = -SEARCH_RADIUS; dy <= SEARCH_RADIUS; dy++) {
    for (let dx = -SEARCH_RADIUS; dx <= SEARCH_RADIUS; dx++) candidates.push({ dx, dy, score: correlate(dx, dy) });
  }
  const [{ dx, dy, score: peak }] = candidates.sort((a, b) => b.score - a.score);
  const findVertex = (before, after) => clamp((after - before) / (2 * (2 * peak - before - after)) || 0, -0.5, 0.5);
  const x = dx + findVertex(correlate(dx - 1, dy), correlate(dx + 1, dy));
  const y = dy + findVertex(correlate(dx, dy - 1), correlate(dx, dy + 1));
  const median = candidates[candidates.length >> 1].score;
  const pixelCount = (target.width - 2 * MARGIN) * (target.height - 2 * MARGIN);
  return { distance: Math.hypot(x, y), gain: peak - correlate(0, 0), prominence: peak - median, pixelCount };
}

/** Returns the root mean square of a block's diagonal Haar coefficients, and the block's mean. */
function measureBlock({ width, data }, top, left) {
  let [energy, sum] = [0, 0];
  for (let y = top; y < top + BLOCK_SIZE; y += 2) {
    for (let index = y * width + left; index < y * width + left + BLOCK_SIZE; index += 2) {
      const [a, b, c, d] = [data[index], data[index + 1], data[index + width], data[index + width + 1]];
      energy += (a - b - c + d) ** 2;
      sum += a + b + c + d;
    }
  }
  return { sigma: Math.sqrt(energy) / BLOCK_SIZE, mean: sum / BLOCK_SIZE ** 2 };
}

/** Estimates the noise's standard deviation, as a fraction of white, in the smoothest blocks. NaN if all are clipped. */
export function estimateNoise(image) {
  const sigmas = [];
  for (let top = 0; top + BLOCK_SIZE <= image.height; top += BLOCK_SIZE) {
    for (let left = 0; left + BLOCK_SIZE <= image.width; left += BLOCK_SIZE) {
      const { sigma, mean } = measureBlock(image, top, left);
      if (Math.abs(mean / image.whiteLevel - 0.5) < 0.48) sigmas.push(sigma / image.whiteLevel); // Clipping hides noise.
    }
  }
  return Float32Array.from(sigmas).sort()[Math.floor(sigmas.length / 10)] ?? NaN;
}
