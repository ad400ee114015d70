// Tiled inference with a fixed-size export on an image of any size.
import { createImage, estimateValueRange, saturateCast } from "./image.js";
import { runModel } from "./model.js";

const clampIndex = (index, length) => Math.min(index, length - 1);
const reflectIndex = (index, length) => Math.abs(((index + length - 1) % (2 * length - 2 || 1)) - length + 1);

/** Returns a square tile as normalized floats. `mapIndex` maps out-of-bounds indices into the image. */
function extractTile(image, top, left, [, tileSize, , channelCount], [low, high], mapIndex) {
  const tile = new Float32Array(tileSize * tileSize * channelCount);
  for (let y = 0, index = 0; y < tileSize; y++) {
    for (let x = 0; x < tileSize; x++) {
      const pixel = mapIndex(top + y, image.height) * image.width + mapIndex(left + x, image.width);
      for (let c = 0; c < channelCount; c++) {
        tile[index++] = (image.data[pixel * image.channelCount + (c % image.channelCount)] - low) / (high - low);
      }
    }
  }
  return tile;
}

/** Returns each tile's start along one axis and the output interval [from, to) that it fills. */
function splitAxis(length, tileSize, { multiple, tile_margin: halo }) {
  const lastStart = Math.max(Math.ceil((length - tileSize) / multiple) * multiple, 0);
  const spans = [];
  for (let covered = 0; covered < length; ) {
    const start = Math.min(Math.max(covered - halo, 0), lastStart);
    const end = start === lastStart ? length : start + tileSize - halo;
    spans.push({ start, from: covered, to: end });
    covered = end;
  }
  return spans;
}

/**
 * Returns the restored `target`, on the pixels of `guide`, which are `manifest.scale` times smaller.
 * `onProgress` is awaited with the completed fraction before each tile, and may throw to stop.
 */
export async function restoreImage(model, manifest, target, guide, onProgress) {
  const shapes = Object.fromEntries(model.getInputDetails().map(({ name, shape }) => [name, shape]));
  const [tileSize, channelCount] = [shapes.guide[1], shapes.target[3]];
  const [low, high] = estimateValueRange(target, manifest.stretch_percentiles);
  const mapIndex = manifest.scale > 1 ? clampIndex : reflectIndex; // Edge padding turns noise into stripes.
  const rows = splitAxis(guide.height, tileSize, manifest);
  const tiles = rows.flatMap((row) => splitAxis(guide.width, tileSize, manifest).map((column) => [row, column]));
  const result = createImage(target, { width: guide.width, height: guide.height, channelCount });
  for (const [index, [row, column]] of tiles.entries()) {
    await onProgress(index / tiles.length);
    const targetOrigin = [row.start / manifest.scale, column.start / manifest.scale];
    const tile = await runModel(model, {
      target: extractTile(target, ...targetOrigin, shapes.target, [low, high], mapIndex),
      guide: extractTile(guide, row.start, column.start, shapes.guide, [0, guide.whiteLevel], mapIndex),
    });
    if (!tile.every(Number.isFinite)) throw new Error("The model returned NaN or infinity. Use the mmunfold command.");
    for (let y = row.from; y < row.to; y++) {
      for (let x = column.from; x < column.to; x++) {
        const source = channelCount * ((y - row.start) * tileSize + x - column.start);
        const destination = channelCount * (y * result.width + x);
        for (let c = 0; c < channelCount; c++) {
          result.data[destination + c] = saturateCast(low + (high - low) * tile[source + c], result.data);
        }
      }
    }
  }
  return result;
}
