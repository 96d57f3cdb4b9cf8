import hashlib
import os
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from reptile import UserError
from reptile.data.encoder import weights
from reptile.data.encoder.weights import PINNED_REVISION, WEIGHTS_FILE, fetch_weights_file
from tests.support.commands import run_reptile
from tests.support.images import write_drawings, write_labeled_photos

PUBLISHED_CONTENT = b"published weights"
LATER_REVISION = "1" * 40


@dataclass
class MockHub:
    endpoint: str = ""
    main_revision: str = PINNED_REVISION
    contents: dict = field(default_factory=lambda: {PINNED_REVISION: PUBLISHED_CONTENT})
    unavailable_count: int = 0  # of the next requests, which get status 503
    is_corrupting: bool = False
    is_main_only: bool = False
    requests: list = field(default_factory=list)


class MockHubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_file_headers()

    def do_GET(self):
        self.wfile.write(self.send_file_headers())

    def send_file_headers(self):
        hub = self.server.hub
        hub.requests.append(self.command)
        requested_revision = self.path.split("/")[-2]
        revision = hub.main_revision if requested_revision == "main" else requested_revision
        content = hub.contents.get(revision, b"")
        status = 200
        if hub.unavailable_count:
            hub.unavailable_count -= 1
            status = 503
        elif not content or (hub.is_main_only and requested_revision != "main"):
            status = 404
        self.send_response(status)
        self.send_header("X-Repo-Commit", revision)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content.upper() if hub.is_corrupting else content

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def small_weights(monkeypatch):
    monkeypatch.setattr(weights, "WEIGHTS_SHA256", hashlib.sha256(PUBLISHED_CONTENT).hexdigest())


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        server.hub = MockHub(endpoint)
        url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.delenv("REPTILE_ENCODER", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.hub
        server.shutdown()


@pytest.fixture
def local_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("REPTILE_ENCODER", str(tmp_path))
    return tmp_path


@pytest.fixture
def unavailable_hub_environment(hub, tmp_path):
    hub.contents.clear()
    return os.environ | {
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_ETAG_TIMEOUT": "10",
        "HF_ENDPOINT": hub.endpoint,
        "REPTILE_CACHE": str(tmp_path / "cache"),
    }


def test_fetch_weights_file_uses_local_directory(local_directory):
    (local_directory / WEIGHTS_FILE).write_bytes(PUBLISHED_CONTENT)
    assert fetch_weights_file() == local_directory / WEIGHTS_FILE


def test_fetch_weights_file_rejects_empty_local_directory(local_directory):
    with pytest.raises(UserError, match=r"without model\.safetensors"):
        fetch_weights_file()


def test_fetch_weights_file_rejects_other_local_weights(local_directory):
    (local_directory / WEIGHTS_FILE).write_bytes(b"other weights")
    with pytest.raises(UserError, match="not the published"):
        fetch_weights_file()


def test_fetch_weights_file_sends_no_request_when_cached(hub):
    path = fetch_weights_file()
    hub.requests.clear()
    assert fetch_weights_file() == path
    assert hub.requests == []


def test_fetch_weights_file_succeeds_after_preflight_503(hub):
    hub.unavailable_count = 1
    assert fetch_weights_file().read_bytes() == PUBLISHED_CONTENT


@pytest.mark.parametrize("main_content", [b"later weights", b""], ids=["changed", "deleted"])
def test_fetch_weights_file_falls_back_to_pinned_revision(hub, main_content):
    hub.main_revision = LATER_REVISION
    hub.contents[LATER_REVISION] = main_content
    assert fetch_weights_file().read_bytes() == PUBLISHED_CONTENT
    assert hub.requests.count("GET") == 1


def test_fetch_weights_file_uses_mirror_that_serves_only_main(hub):
    hub.is_main_only = True
    assert fetch_weights_file().read_bytes() == PUBLISHED_CONTENT


@pytest.mark.parametrize("is_link_deleted", [False, True])
def test_fetch_weights_file_replaces_corrupt_blob(hub, is_link_deleted):
    path = fetch_weights_file()
    path.resolve().write_bytes(PUBLISHED_CONTENT.upper())
    if is_link_deleted:
        path.unlink()
    assert fetch_weights_file().read_bytes() == PUBLISHED_CONTENT


def test_fetch_weights_file_recovers_after_corrupt_downloads(hub):
    hub.is_corrupting = True
    with pytest.raises(UserError, match="checksum mismatch"):
        fetch_weights_file()
    hub.is_corrupting = False
    assert fetch_weights_file().read_bytes() == PUBLISHED_CONTENT


def test_fetch_weights_file_does_not_retry_when_connection_fails(hub, monkeypatch):
    monkeypatch.setattr(MockHubHandler, "do_HEAD", lambda handler: hub.requests.append("HEAD"))
    with pytest.raises(UserError, match="REPTILE_ENCODER"):
        fetch_weights_file()
    assert hub.requests == ["HEAD"]


@pytest.mark.slow
def test_predict_explains_manual_download_when_hub_is_unavailable(
    unavailable_hub_environment, tmp_path
):
    photos = write_labeled_photos(tmp_path / "photos", range(2), range(2))
    process = run_reptile(
        "predict", photos, "--support", photos, env=unavailable_hub_environment, expected_status=2
    )
    for expected_text in ("88 MB", "model.safetensors", "REPTILE_ENCODER"):
        assert expected_text in process.stderr


@pytest.mark.slow
def test_predict_sends_no_request_for_drawings(hub, unavailable_hub_environment, tmp_path):
    drawings = write_drawings(tmp_path / "drawings", drawing_count=1)
    run_reptile("predict", drawings, "--support", drawings, env=unavailable_hub_environment)
    assert hub.requests == []
