// Decoding and encoding of image files. Browsers decode only 8 bits, so fast-png decodes 16-bit PNG.
import { decode, encode } from "fast-png";
import { createImage, MAX_PIXEL_COUNT } from "./image.js";

const PNG_SIGNATURE = 0x89504e47;

function checkPixelCount(file, width, height) {
  if (width * height <= MAX_PIXEL_COUNT) return;
  throw new Error(`${file.name} has over ${Math.floor(MAX_PIXEL_COUNT / 1e6)} megapixels. Use the mmunfold command.`);
}

function throwDecodeError(file, cause) {
  throw new Error(`${file.name} is not an image that this browser can read. Try a PNG or a JPEG.`, { cause });
}

/** Converts interleaved gray or RGB samples, with or without alpha, to an image with a `hasTransparency` flag. */
function removeAlpha({ width, height, channels, data, transparency }, whiteLevel) {
  const channelCount = channels < 3 ? 1 : 3;
  const image = createImage({ width, height, channelCount, whiteLevel, hasTransparency: false }, {}, data.constructor);
  for (let pixel = 0; pixel < width * height; pixel++) {
    const offset = pixel * channels;
    for (let c = 0; c < channelCount; c++) image.data[pixel * channelCount + c] = data[offset + c];
    image.hasTransparency ||=
      channels > channelCount ? data[offset + channelCount] === 0 : !!transparency?.every((key, c) => key === data[offset + c]);
  }
  return image;
}

async function decodeWithBrowser(file) {
  const bitmap = await createImageBitmap(file, { colorSpaceConversion: "none" }).catch((error) => throwDecodeError(file, error));
  const { width, height } = bitmap;
  checkPixelCount(file, width, height);
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.drawImage(bitmap, 0, 0);
  return removeAlpha({ width, height, channels: 4, data: context.getImageData(0, 0, width, height).data }, 255);
}

async function decode16BitPng(file) {
  const png = await file
    .arrayBuffer()
    .then((buffer) => decode(buffer, { checkCrc: true }))
    .catch((error) => throwDecodeError(file, error));
  const image = removeAlpha(png, 65535);
  const maximum = image.data.reduce((a, b) => Math.max(a, b), 255);
  if (maximum < 2 ** 14) image.whiteLevel = 2 ** Math.ceil(Math.log2(maximum + 1)) - 1; // Such as 12 bits stored in 16.
  return image;
}

export async function decodeImage(file) {
  const header = new DataView(await file.slice(0, 25).arrayBuffer().catch((error) => throwDecodeError(file, error)));
  const is16BitPng = header.byteLength === 25 && header.getUint32(0) === PNG_SIGNATURE && header.getUint8(24) === 16;
  if (!is16BitPng) return decodeWithBrowser(file);
  checkPixelCount(file, header.getUint32(16), header.getUint32(20));
  return decode16BitPng(file);
}

/** Returns a PNG with the image's bit depth and channels. */
export function encodePng({ width, height, channelCount, data }) {
  const png = encode({ width, height, data, channels: channelCount, depth: 8 * data.BYTES_PER_ELEMENT });
  return new Blob([png], { type: "image/png" });
}
