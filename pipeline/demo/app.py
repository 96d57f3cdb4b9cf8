"""The demo's HTTP server, which listens on loopback only."""

import logging
import socket
import tempfile
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from flask import Flask, Response, abort, jsonify, request
from pydantic import Field, TypeAdapter, ValidationError
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge
from werkzeug.serving import make_server

from pipeline.demo.session import MAX_EXAMPLES, DemoSession, PredictionRequest
from reptile import Classifier, UserError
from reptile.data.sources.image_directory import infer_class_names

MAX_REQUEST_BYTES = 64 << 20

_HOST = "127.0.0.1"
_PATH_LIST = TypeAdapter[list[str]](
    Annotated[list[str], Field(min_length=1, max_length=MAX_EXAMPLES)]
)
_CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"


def create_app(session: DemoSession) -> Flask:
    """Return the Flask application that serves the page and the API of `session`."""
    app = Flask(__name__)
    # TRUSTED_HOSTS prevents DNS rebinding, and the origin check cross-site requests.
    app.config.update(TRUSTED_HOSTS=[_HOST, "localhost"], MAX_CONTENT_LENGTH=MAX_REQUEST_BYTES)
    app.before_request(_reject_cross_origin_post)
    app.after_request(_add_security_headers)
    for error_type in (UserError, ValidationError, FileNotFoundError, HTTPException):
        app.register_error_handler(error_type, _format_error_response)

    @app.get("/")
    def get_page() -> Response:
        return app.send_static_file("index.html")

    @app.post("/images")
    def upload_image() -> Response:
        return jsonify(digest=session.save_image(request.get_data()))

    @app.get("/thumbnails/<digest>")
    def get_thumbnail(digest: str) -> Response:
        return Response(session.read_thumbnail(digest), mimetype="image/png")

    @app.post("/labels")
    def infer_labels() -> Response:
        return jsonify(infer_class_names(_PATH_LIST.validate_json(request.get_data())))

    @app.post("/prediction")
    def predict_query() -> Response:
        return jsonify(session.predict_query(_parse_request()))

    @app.post("/examples")
    def download_examples() -> Response:
        content = session.archive_examples(_parse_request().examples)
        return Response(content, mimetype="application/zip")

    @app.post("/classifier")
    def download_classifier() -> Response:
        content = session.serialize_classifier(_parse_request().examples)
        return Response(content, mimetype="application/octet-stream")

    return app


def serve_demo(classifier: Classifier, port: int) -> None:
    """Print the demo's URL and serve it until interrupted, then delete the uploads.

    Args:
        classifier: An unfitted classifier that holds the model and options.
        port: Loopback port, or 0 for any free port.

    Raises:
        UserError: If the port is unavailable, or the model does not take images.
    """
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise UserError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another --port."
        ) from None
    with listener, tempfile.TemporaryDirectory() as upload_directory:
        app = create_app(DemoSession(classifier, Path(upload_directory)))
        server = make_server(_HOST, port, app, threaded=True, fd=listener.fileno())
        url = f"http://{_HOST}:{listener.getsockname()[1]}"
        print(f"Open {url} in a browser. Ctrl-C stops the server.", flush=True)
        server.serve_forever()


def _parse_request() -> PredictionRequest:
    return PredictionRequest.model_validate_json(request.get_data())


def _reject_cross_origin_post() -> None:
    if request.method == "POST" and request.origin != request.host_url.rstrip("/"):
        abort(HTTPStatus.FORBIDDEN, "Cross-origin requests are not allowed.")


def _add_security_headers(response: Response) -> Response:
    response.headers["Content-Security-Policy"] = _CONTENT_SECURITY_POLICY
    response.headers["Cross-Origin-Resource-Policy"] = "same-origin"
    return response


def _format_error_response(error: Exception) -> tuple[Response, int]:
    status: int = HTTPStatus.BAD_REQUEST
    match error:
        case RequestEntityTooLarge():
            message = f"The file exceeds {MAX_REQUEST_BYTES >> 20} MiB."
            status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        case HTTPException():
            message = str(error.description)
            status = error.code or status
        case FileNotFoundError():  # on this status, the page uploads its images again
            message = "An image has not been uploaded."
            status = HTTPStatus.NOT_FOUND
        case ValidationError():
            message = f"The request must contain 1 to {MAX_EXAMPLES:,} labeled examples."
        case _:
            message = str(error)
    return jsonify(error=message), status
