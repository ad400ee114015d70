"""Restores an image through TF Serving's REST API, using only the standard library.

python export/rest_client.py band.png photo.png restored.png
"""

import argparse
import base64
import json
from pathlib import Path
from urllib.request import Request, urlopen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("target", "guide", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--server", default="localhost:8501")
    parser.add_argument("--model", default="spectral-x4")
    parser.add_argument("--timeout", type=float, default=200, help="in seconds")
    arguments = parser.parse_args()

    instance = {
        f"{name}_bytes": {"b64": base64.b64encode(getattr(arguments, name).read_bytes()).decode()}
        for name in ("target", "guide")
    }
    request = Request(
        f"http://{arguments.server}/v1/models/{arguments.model}:predict",
        json.dumps({"signature_name": "serve_images", "instances": [instance]}).encode(),
        {"Content-Type": "application/json"},
    )
    with urlopen(request, timeout=arguments.timeout) as response:
        (prediction,) = json.load(response)["predictions"]
    with arguments.output.open("xb") as file:
        file.write(base64.b64decode(prediction["b64"]))


if __name__ == "__main__":
    main()
