"""A mock S3 server on loopback."""

import time
from contextlib import contextmanager

from reptile.system.process import override_environment


@contextmanager
def start_mock_bucket():
    """Yield the URL of an empty bucket. Processes started in the block inherit access to it."""
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    host, port = server.get_host_and_port()
    variables = {
        "AWS_ENDPOINT_URL": f"http://{host}:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
    }
    try:
        with override_environment(variables):
            s3fs.S3FileSystem.clear_instance_cache()
            name = f"bucket-{time.time_ns()}"
            s3fs.S3FileSystem().mkdirs(name, exist_ok=True)
            yield f"s3://{name}"
    finally:
        server.stop()


def upload_directory(directory, bucket):
    """Copy the files under `directory` to a prefix of the same name, and return its URI."""
    import s3fs

    prefix = f"{bucket}/{directory.name}"
    paths = filter(lambda path: path.is_file(), directory.rglob("*"))
    s3fs.S3FileSystem().pipe(
        {f"{prefix}/{path.relative_to(directory).as_posix()}": path.read_bytes() for path in paths}
    )
    return prefix
