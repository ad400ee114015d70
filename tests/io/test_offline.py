"""Opening a local file makes no network request. Every URL refers to the test's own server."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import rasterio
import tifffile

from keras_mmunfold import InputError
from keras_mmunfold.image.projection import configure_gdal
from keras_mmunfold.io.formats import read_image

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

PIXELS = np.arange(64, dtype=np.uint8).reshape(8, 8)
VRT_XML = """<VRTDataset rasterXSize="8" rasterYSize="8"><VRTRasterBand dataType="Byte" band="1">
<SimpleSource>{}</SimpleSource></VRTRasterBand></VRTDataset>"""
WMS_XML = """<GDAL_WMS><Service name="TMS"><ServerUrl>{}/${{z}}/${{x}}/${{y}}</ServerUrl></Service>
<DataWindow><UpperLeftX>0</UpperLeftX><UpperLeftY>8</UpperLeftY><LowerRightX>8</LowerRightX>
<LowerRightY>0</LowerRightY><TileLevel>0</TileLevel><SizeX>8</SizeX><SizeY>8</SizeY></DataWindow>
</GDAL_WMS>"""


def make_vrt(source):
    return VRT_XML.format(f'<SourceFilename relativeToVRT="1">{source}</SourceFilename>')


@pytest.fixture
def server(monkeypatch):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{http_server.server_port}", requests
        http_server.shutdown()


def make_remote_reference_cases(url):
    """Return the file contents by name for each case. The test opens the first file."""
    return [
        {"a.vrt": make_vrt(f"/vsicurl/{url}/a.tif")},
        {"a.vrt": make_vrt(f"{url}/a.tif")},
        {"a.vrt": make_vrt(f"/vsizip//vsicurl/{url}/a.zip/a.tif")},
        {"a.vrt": make_vrt(f'NETCDF:"{url}/a.nc":band')},
        {"a.vrt": VRT_XML.format(f"<sourcefilename>{url}/a.tif</sourcefilename>")},
        {"vrt-content.tif": make_vrt(f"/vsicurl/{url}/b.tif")},
        {"a.vrt": make_vrt("b.vrt"), "b.vrt": make_vrt(f"/vsicurl/{url}/c.tif")},
        {"a.vrt": make_vrt("a.xml"), "a.xml": WMS_XML.format(url)},
        {"a.xml": WMS_XML.format(url)},
        {"local.tif": None, "local.tif.msk": make_vrt(f"/vsicurl/{url}/d.tif")},
    ]


@pytest.mark.parametrize("case_index", range(len(make_remote_reference_cases(""))))
def test_remote_reference_is_rejected_without_request(case_index, server, tmp_path):
    url, requests = server
    files = make_remote_reference_cases(url)[case_index]
    for name, text in files.items():
        (tmp_path / name).write_text(text) if text else tifffile.imwrite(tmp_path / name, PIXELS)
    with pytest.raises(InputError, match=r"not a local file|a service|unsupported"):
        read_image(tmp_path / next(iter(files)))
    assert requests == []


@pytest.mark.parametrize("prefix", ["/vsicurl/", "/vsicurl_streaming/", ""])
def test_configure_gdal_disables_network_access(prefix, server, tmp_path):
    url, requests = server

    def sends_request(name):
        (tmp_path / name).write_text(make_vrt(f"{prefix}{url}/{name}.tif"))
        with pytest.raises(rasterio.RasterioIOError), rasterio.open(tmp_path / name) as dataset:
            dataset.read()
        return bool(requests)

    with configure_gdal():
        assert not sends_request("configured.vrt")
    assert sends_request("default.vrt")


def test_local_vrt_is_read_and_its_sources_cannot_be_overwritten(run_cli_expecting_error, tmp_path):
    tifffile.imwrite(source := tmp_path / "b.tif", PIXELS)
    (path := tmp_path / "a.vrt").write_text(make_vrt("b.tif"))
    np.testing.assert_array_equal(read_image(path).pixels[..., 0], PIXELS)
    assert "also an input" in run_cli_expecting_error(
        "denoise", path, path, "-o", source, "--overwrite"
    )
