"""moto's S3 server on loopback, which logs each request, and fails those that a test chooses."""

import io
import logging
import os
import re
import secrets
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

SECRET = "dummy/secret+key"
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_MAX_ATTEMPTS": "1",
    "no_proxy": "127.0.0.1",
}
DENIED = 403, "AccessDenied"
BROKEN = 500, "InternalError"
UNSUPPORTED = 501, "NotImplemented"
# The request is carried out twice, as when the first answer is lost and the client tries again.
REPEATED = "repeated"
EMPTY_PAGE = (
    b"<ListBucketResult><KeyCount>0</KeyCount><IsTruncated>true</IsTruncated>"
    b"<NextContinuationToken>from-the-start</NextContinuationToken></ListBucketResult>"
)


class Request(NamedTuple):
    method: str
    path: str
    query: str
    range: str
    if_match: str
    if_none_match: str

    @property
    def is_write(self):
        return self.method not in ("GET", "HEAD")

    @property
    def length(self):
        first, last = map(int, re.findall(r"\d+", self.range))
        return last - first + 1


class Server:
    def __init__(self):
        import boto3
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self._lock = threading.Lock()
        self._rule = None
        self.requests = []
        endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = ENVIRONMENT | {"AWS_ENDPOINT_URL": endpoint}
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=endpoint,
            aws_access_key_id="dummy",
            aws_secret_access_key=SECRET,
        )
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()

    def _answer(self, environ, start_response):
        keys = "REQUEST_METHOD", "PATH_INFO", "QUERY_STRING", "HTTP_RANGE"
        keys += "HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"
        request = Request(*(environ.get(key, "") for key in keys))
        environ["QUERY_STRING"] = request.query.replace("continuation-token=from-the-start", "")
        with self._lock:
            self.requests.append(request)
            failure = self._rule and self._rule(request)
            if not failure:
                return self._moto(environ, start_response)
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        if failure == REPEATED:
            self._moto(environ | {"wsgi.input": io.BytesIO(body)}, lambda *_: None)
            return self._moto(environ | {"wsgi.input": io.BytesIO(body)}, start_response)
        if isinstance(failure, bytes):
            start_response("200 OK", [("Content-Type", "application/xml")])
            return [failure]
        status, code = failure
        start_response(f"{status} {code}", [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]

    @contextmanager
    def failing(self, rule):
        """`rule` sees each request first, and may return a failure, REPEATED or an XML answer."""
        self._rule = rule
        try:
            yield
        finally:
            self._rule = None


class Bucket:
    def __init__(self, server):
        self.name = f"bucket-{secrets.token_hex(4)}"
        self.url = f"s3://{self.name}"
        self.environment = server.environment
        self.failing = server.failing
        self.requests = server.requests
        self._client = server.client
        self._client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self._client.put_object(Bucket=self.name, Key=key, Body=data)

    def get(self, key):
        return self._client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def upload(self, folder, prefix):
        for file in filter(Path.is_file, folder.rglob("*")):
            self.put(f"{prefix}/{file.relative_to(folder)}", file.read_bytes())
        return f"{self.url}/{prefix}"

    def names(self):
        listing = self._client.list_objects_v2(Bucket=self.name)
        return sorted(each["Key"] for each in listing.get("Contents", []))

    def unfinished_uploads(self):
        uploads = self._client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
        return [each["Key"] for each in uploads]


def with_environment(environment, function, *args):
    """For `run_ranks`, whose processes do not inherit the test's variables."""
    os.environ.update(environment)
    return function(*args)
