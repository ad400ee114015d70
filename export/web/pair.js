// Validation and geometry of a target and its guide.
import { averageChannels, MAX_PIXEL_COUNT, resampleImage } from "./image.js";
import { correlateEdges, estimateNoise, estimateOffset } from "./measure.js";

// These thresholds were chosen on training pairs of FAID, EPFL RGB-NIR, RoadScene and Middlebury 2014.
const MAX_OFFSET = 3; // In pixels of the network's guide. Pairs that were published as aligned are often 1 px off.
const MIN_OFFSET_GAIN = 0.02; // In correlation. Along parallel edges, any offset fits about as well as none.
const MIN_OFFSET_Z_SCORE = 2; // The same gain in units of its sampling error, which dominates in small images.
const MIN_PROMINENCE = 0.04; // In correlation. Aligned pairs exceed it even with noise of sigma 75/255.
const MIN_SEARCH_SIZE = 40; // In downsampled pixels. Smaller images correlate by chance.
const MAX_NOISE_RATIO = 2; // The guide's noise over the target's.
const NOISE_FLOOR = 0.5 / 255; // Added to the target's noise, because clean photos differ by this much.

function isColor({ data, channelCount, whiteLevel }) {
  const tolerance = (8 / 255) * whiteLevel; // Allows for JPEG's chroma error.
  for (let index = 0; channelCount === 3 && index < data.length; index += 3) {
    if (Math.abs(data[index] - data[index + 1]) + Math.abs(data[index] - data[index + 2]) > tolerance) return true;
  }
  return false;
}

/** Returns an error message if the model cannot process the pair. */
function findInputError(target, guide, { task, scale }) {
  const sizes = `The image is ${target.width}x${target.height} and its guide ${guide.width}x${guide.height}`;
  const ratio = guide.width / target.width;
  if (Math.abs(guide.height / ratio - target.height) > Math.max(1 + target.height / target.width, 0.01 * target.height)) {
    return `${sizes}, so their aspect ratios differ. Crop them to the same field of view.`;
  }
  if (scale > 1 && ratio < 1) return `${sizes}. The guide must be the larger one: swap them.`;
  if (ratio < scale / 2) return `${sizes}. The guide must be at least ${scale / 2} times as wide.`;
  if (target.width * target.height * scale ** 2 > MAX_PIXEL_COUNT) return `${sizes}: too large for this page.`;
  if (scale > 1 && isColor(target)) return "The image is RGB, but must be a single grayscale band. Save it without a colormap.";
  if (target.hasTransparency || (task === "depth" && target.data.includes(0))) {
    return "The image has nodata pixels (transparent, or a depth of 0). The mmunfold command inpaints them.";
  }
}

/** Returns a warning if the images, which are gray and of one size, appear to be swapped. */
function findSwapWarning(target, guide) {
  if (estimateNoise(guide) > MAX_NOISE_RATIO * estimateNoise(target) + NOISE_FLOOR) {
    return "The guide is noisier than the image, so they may be swapped. The guide must be the flash photo.";
  }
}

/**
 * Returns a warning if two gray images of one size are not aligned. One of their pixels spans `step`
 * pixels of the network's guide. The message gives the offset in a file that is `fileWidth` pixels wide.
 */
function findAlignmentWarning(target, guide, step, fileWidth) {
  if (Math.min(target.width, target.height) < MIN_SEARCH_SIZE) return;
  const { distance, gain, prominence, pixelCount } = estimateOffset(target, guide);
  if (prominence < MIN_PROMINENCE) {
    return "The image and its guide have no edges in common. They may show different scenes, or be far out of register.";
  }
  if (distance > MAX_OFFSET / step && gain > Math.max(MIN_OFFSET_GAIN, MIN_OFFSET_Z_SCORE / Math.sqrt(pixelCount))) {
    const offset = Math.round((distance * fileWidth) / guide.width);
    return `The image and its guide are out of register by about ${offset} px, or show different scenes. The mmunfold command registers a pair.`;
  }
}

function prepareDenoisingPair(target, originalGuide) {
  const guide = resampleImage(originalGuide, target);
  const planes = [target, guide].map((image) => averageChannels(image, Float32Array));
  const halfSize = { width: Math.ceil(target.width / 2), height: Math.ceil(target.height / 2) }; // Halves the noise.
  const halfPlanes = planes.map((plane) => resampleImage(plane, halfSize));
  const warning = findSwapWarning(...planes) ?? findAlignmentWarning(...halfPlanes, 2, originalGuide.width);
  return { target, guide, outputSize: target, warning };
}

function prepareUpscalingPair(target, guide, scale) {
  const [targetPlane, guidePlane] = [target, guide].map((image) => averageChannels(image, Float32Array));
  const scaledSize = { width: scale * target.width, height: scale * target.height };
  // If the guide's size is not a multiple of `scale`, the target either spans the guide or was
  // sampled at exactly `scale` from the top left corner. The correlation of edges distinguishes these.
  const spanning = resampleImage(guidePlane, target);
  const canBeExact = ["width", "height"].every((axis) => Math.abs(guide[axis] - scaledSize[axis]) < scale);
  const exact = canBeExact && resampleImage(guidePlane, target, [scale, scale]);
  const isExact = canBeExact && correlateEdges(targetPlane, exact) >= correlateEdges(targetPlane, spanning);
  return {
    target: averageChannels(target),
    guide: isExact ? guide : resampleImage(guide, scaledSize),
    outputSize: guide,
    warning: findAlignmentWarning(targetPlane, isExact ? exact : spanning, scale, guide.width),
  };
}

/**
 * Returns the model's `target` and `guide`, the result's `outputSize`, and a `warning` if the pair is
 * unlikely to give a good result. Throws if the model cannot process the pair.
 */
export function preparePair(target, guide, manifest) {
  const errorMessage = findInputError(target, guide, manifest);
  if (errorMessage) throw new Error(errorMessage);
  return manifest.scale > 1 ? prepareUpscalingPair(target, guide, manifest.scale) : prepareDenoisingPair(target, guide);
}
