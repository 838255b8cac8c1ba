"""Enough of S3's protocol for the store, on loopback, with a link that can be slowed and faults to order."""

import hashlib
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_PIECE_BYTES = 16 << 10


class MockS3(ThreadingHTTPServer):
    """`fault(method, key, query)` may return a status to answer with, or "drop" to close the connection."""

    location = "s3://bucket/prefix"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.parts, self.listings = {}, {}, 0
        self.fault = lambda method, key, query: None
        # Shared by all connections, as a real link is.
        self.bytes_per_second, self.link = None, threading.Lock()
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": "test-access-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret-key",
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients that time out break their connections."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self):
        url = urlsplit(self.path)
        key = unquote(url.path).removeprefix("/bucket").lstrip("/")
        query = {name: value for name, (value,) in parse_qs(url.query, keep_blank_values=True).items()}
        size = int(self.headers.get("content-length", 0))
        body = b"".join(self.rfile.read(end - start) for start, end in self.paced(size))
        fault = self.server.fault(self.command, key, query)
        if fault == "drop" or len(body) < size:
            self.close_connection = True
            return
        status, content, headers = (fault, b"<Error/>", {}) if fault else self.act(key, query, body)
        self.send_response(status)
        headers |= {"Content-Length": len(content), "Last-Modified": self.date_time_string(), "ETag": '"0"'}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        for start, end in self.paced(0 if self.command == "HEAD" else len(content)):
            self.wfile.write(content[start:end])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def paced(self, size):
        for start in range(0, size, _PIECE_BYTES):
            end = min(size, start + _PIECE_BYTES)
            if rate := self.server.bytes_per_second:
                with self.server.link:
                    time.sleep((end - start) / rate)
                time.sleep(0.0001)  # Lets another connection take the link.
            yield start, end

    def act(self, key, query, body):
        objects, parts = self.server.objects, self.server.parts
        if "list-type" in query:
            self.server.listings += 1
            listed = "".join(
                f"<Contents><Key>{name}</Key><Size>{len(content)}</Size>"
                f"<ETag>{hashlib.md5(content).hexdigest()}</ETag>"
                "<LastModified>2100-01-01T00:00:00Z</LastModified></Contents>"
                for name, content in sorted(objects.items())
                if name.startswith(query["prefix"])
            )
            return 200, f"<ListBucketResult>{listed}</ListBucketResult>".encode(), {}
        if "uploads" in query:
            parts[key] = {}
            return (
                200,
                b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>",
                {},
            )
        if "delete" in query:
            name = re.search("<Key>(.*)</Key>", body.decode())[1]
            objects.pop(name, None)
            return 200, f"<DeleteResult><Deleted><Key>{name}</Key></Deleted></DeleteResult>".encode(), {}
        if "partNumber" in query:
            parts[key][int(query["partNumber"])] = body
        elif self.command == "POST":
            objects[key] = b"".join(part for _, part in sorted(parts.pop(key).items()))
            return 200, b"<CompleteMultipartUploadResult><ETag>0</ETag></CompleteMultipartUploadResult>", {}
        elif self.command == "PUT":
            if "if-none-match" in self.headers and key in objects:
                return 412, b"<Error/>", {}
            objects[key] = body
        elif self.command == "DELETE":
            objects.pop(key, None)
        elif key not in objects:
            return 404, b"<Error/>", {}
        elif asked := self.headers.get("range"):
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            whole = objects[key]
            return 206, whole[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(whole)}"}
        else:
            return 200, objects[key], {}
        return 200, b"", {}
