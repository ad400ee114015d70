"""Builds the web page in export/web/build and serves it on localhost. Requires npm."""

import argparse
import json
import shutil
import subprocess
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from PIL import Image

from keras_mmunfold import load_model, tasks
from keras_mmunfold.export import export_tflite

SOURCE_DIRECTORY = Path(__file__).parent
PRESETS = {"spectral": "spectral-x4", "depth": "depth-x4", "denoise": "denoise"}


def build_site(site_directory: Path, tile_size: int = 512) -> None:
    """Write the page, its models and sample inputs to `site_directory`, for any static host."""
    site_directory.mkdir(parents=True, exist_ok=True)
    for path in SOURCE_DIRECTORY.iterdir():
        if path.suffix in (".html", ".css", ".js") or path.name == "package.json":
            shutil.copy(path, site_directory)
    subprocess.run(
        [shutil.which("npm") or "npm", "install", "--silent"], cwd=site_directory, check=True
    )
    for task, preset in PRESETS.items():
        model, path = load_model(preset), site_directory / f"{task}.tflite"
        print(export_tflite(model, path, size=(tile_size, tile_size), overwrite=True))
        metadata = json.loads(zipfile.ZipFile(path).read("mmunfold.json"))
        path.with_suffix(".json").write_text(
            json.dumps(metadata["model"]["manifest"] | metadata["usage"])
        )
        for name, image in (
            tasks.find(task)
            .load_sample_inputs(model.manifest.scale)
            .to_network_inputs(model.manifest)
            .items()
        ):
            pixels = np.rint(255 * image.squeeze()).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(site_directory / f"{task}-{name}.png")


def create_server(site_directory: Path, port: int) -> ThreadingHTTPServer:
    return ThreadingHTTPServer(
        ("127.0.0.1", port), partial(SimpleHTTPRequestHandler, directory=site_directory)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    with create_server(SOURCE_DIRECTORY / "build", parser.parse_args().port) as server:
        build_site(SOURCE_DIRECTORY / "build")
        print(f"Open http://127.0.0.1:{server.server_port}/ and press Ctrl+C here to stop.")
        server.serve_forever()


if __name__ == "__main__":
    main()
