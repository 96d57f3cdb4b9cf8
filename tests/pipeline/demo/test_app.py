import io
import os
import re
import signal
import subprocess

import numpy as np
import pytest
import requests
from PIL import Image

import reptile
from pipeline.demo.app import MAX_REQUEST_BYTES, create_app
from pipeline.demo.session import DemoSession
from reptile.data.sources.synthetic import draw_scribble
from tests.support.commands import REPTILE_EXECUTABLE
from tests.support.images import encode_image

SAME_ORIGIN = {"Origin": "http://localhost"}


@pytest.fixture
def client(tmp_path):
    """An in-process client, which opens no socket."""
    return create_app(DemoSession(reptile.Classifier(), tmp_path)).test_client()


@pytest.fixture
def uploaded_digest(client):
    content = encode_image(draw_scribble(0, 0, 0))
    return client.post("/images", data=content, headers=SAME_ORIGIN).json["digest"]


def test_app_serves_thumbnail_of_upload(client, uploaded_digest):
    thumbnail = Image.open(io.BytesIO(client.get(f"/thumbnails/{uploaded_digest}").data))
    assert np.ptp(thumbnail) > 0


@pytest.mark.parametrize("headers", [{"Origin": "http://example.com"}, {}])
def test_app_rejects_post_from_other_origin(client, headers):
    assert client.post("/images", headers=headers).status_code == 403


def test_app_rejects_untrusted_host_header(client):
    headers = {"Host": "example.com", "Origin": "http://example.com"}
    assert client.post("/images", headers=headers).status_code == 400


def test_app_rejects_oversized_upload(client):
    response = client.post("/images", data=bytes(MAX_REQUEST_BYTES + 1), headers=SAME_ORIGIN)
    assert response.status_code == 413


@pytest.mark.parametrize(("path", "body"), [("/images", b"AAAA"), ("/prediction", b"{")])
def test_app_rejects_malformed_body(client, path, body):
    assert client.post(path, data=body, headers=SAME_ORIGIN).status_code == 400


@pytest.mark.parametrize(
    ("digest", "expected_status"), [(None, 200), ("0" * 64, 404), ("../other", 400)]
)
def test_app_archives_only_uploaded_digests(client, uploaded_digest, digest, expected_status):
    body = {"examples": [{"label": "a", "name": "a.png", "digest": digest or uploaded_digest}]}
    assert client.post("/examples", json=body, headers=SAME_ORIGIN).status_code == expected_status


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGTERM])
def test_serve_demo_deletes_uploads_on_signal(tmp_path, signal_number):
    with subprocess.Popen(
        [REPTILE_EXECUTABLE, "demo", "--port=0"],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # tests may run in nohup
    ) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            content = encode_image(draw_scribble(0, 0, 0))
            response = requests.post(f"{url}/images", content, headers={"Origin": url}, timeout=60)
            assert list(tmp_path.glob(f"*/{response.json()['digest']}"))
            server.send_signal(signal_number)
            server.wait(60)
        finally:
            server.kill()
    assert list(tmp_path.iterdir()) == []
