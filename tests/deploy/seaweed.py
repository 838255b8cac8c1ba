"""A real S3 server on loopback, which can be stopped and started again on the same data."""

import json
from contextlib import ExitStack, suppress
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from benchmarks.processes import free_ports, running
from tests.deploy.programs import program

PARTS = ("master", "volume", "filer", "s3")
BUCKET = "models"
ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"


class Seaweed:
    def __init__(self, folder):
        self.folder = folder
        names = [f"{part}.port{kind}" for part in PARTS for kind in ("", ".grpc")]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.url = f"http://127.0.0.1:{self.ports['s3.port']}"
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
        }
        self._started = ExitStack()

    def start(self):
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identities = [
            {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        ]
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))
        options = {
            **self.ports,
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 32,
            "volume.preStopSeconds": 0,
            "filer.localSocket": self.folder / "filer.sock",
            "s3": "true",
            "s3.config": self.folder / "s3.json",
            "s3.localSocket": self.folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [program("weed"), "server", *(f"-{name}={value}" for name, value in options.items())]
        ready = running(command, self._takes_writes, cwd=self.folder, start_seconds=90)
        self.process = self._started.enter_context(ready)

    def crash(self):
        self.process.kill()
        self._started.close()
        for part in PARTS:
            # No option moves these.
            Path(f"/tmp/seaweedfs-{part}-grpc-{self.ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)

    def _takes_writes(self):
        """The first write also makes the bucket."""
        keys = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        with suppress(BaseError):
            S3Store(BUCKET, endpoint=self.url, region="us-east-1", **keys, **options).put(
                "probe", bytes(4096)
            )
            return True
        return False
