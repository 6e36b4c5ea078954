"""SeaweedFS on loopback, behind a relay that delays each request and counts the traffic.

It needs Linux, and ``weed`` on the PATH. Run as a program, this file is the relay.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

HOST, BUCKET, KEY, SECRET = "127.0.0.1", "models", "benchmark", "benchmark"
_METHODS = (b"GET ", b"HEAD ", b"PUT ", b"POST ", b"DELETE ")
_PIPE = 1 << 20


class S3:
    """`direct` is the server's own address, and `delayed` that of the relay."""

    def __init__(self, direct: str, relay: subprocess.Popen[str]) -> None:
        self.direct, self._relay = direct, relay
        self.delayed = f"http://{HOST}:{self._answer()}"

    def traffic(self) -> tuple[int, int]:
        """The requests, and the bytes of the answers with their headers, since the last call."""
        print(file=self._relay.stdin, flush=True)
        return tuple(self._answer())

    def _answer(self):
        return json.loads(self._relay.stdout.readline())


@contextlib.contextmanager
def serving(folder: Path, delay: float) -> Iterator[S3]:
    """Inside it, the environment sends every S3 client to the relay, and nowhere else."""
    import s3fs

    parts = ("master", "volume", "filer", "s3")
    services = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(services, _free_ports(len(services)), strict=True))
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": KEY, "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    (folder / "volumes").mkdir(exist_ok=True)
    weed = ["weed", "server", "-s3", f"-ip={HOST}", f"-dir={folder / 'volumes'}"]
    weed += ["-master.telemetry=false", "-s3.port.iceberg=0", f"-s3.config={folder / 's3.json'}"]
    weed += ["-volume.max=64", *(f"-{name}={port}" for name, port in ports.items())]
    relay = [sys.executable, __file__, str(ports["s3.port"]), str(delay)]
    with (
        _running(weed, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=folder),
        _running(relay, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process,
    ):
        s3 = S3(f"http://{HOST}:{ports['s3.port']}", process)
        settings = {
            "AWS_ENDPOINT_URL": s3.delayed,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
            "NO_PROXY": HOST,
        }
        with mock.patch.dict(os.environ, settings):
            _wait_for(ports["s3.port"])
            fs = s3fs.S3FileSystem(endpoint_url=s3.direct)
            if not fs.exists(BUCKET):
                fs.mkdir(BUCKET)
            yield s3


@contextlib.contextmanager
def _running(command: list[str], **options) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


def _wait_for(port: int) -> None:
    for _ in range(600):
        with contextlib.suppress(ConnectionError), socket.create_connection((HOST, port)):
            return
        time.sleep(0.1)
    raise TimeoutError("SeaweedFS did not start")


def _relay(port: int, delay: float) -> None:
    requests, sent = [], []

    def forward(client: socket.socket, server: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := client.recv(_PIPE):
                if data.startswith(_METHODS):
                    requests.append(1)
                    time.sleep(delay)
                server.sendall(data)
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    def answer(client: socket.socket) -> None:
        """The kernel moves the bodies, so that the relay takes little from the two sides."""
        pipe_out, pipe_in = os.pipe()
        with contextlib.suppress(OSError), client, socket.create_connection((HOST, port)) as server:
            for side in (client, server):
                side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            fcntl.fcntl(pipe_in, fcntl.F_SETPIPE_SZ, _PIPE)
            threading.Thread(target=forward, args=(client, server), daemon=True).start()
            while count := os.splice(server.fileno(), pipe_in, _PIPE):
                sent.append(count)
                while count:
                    count -= os.splice(pipe_out, client.fileno(), count)
            client.shutdown(socket.SHUT_RDWR)
        os.close(pipe_out)
        os.close(pipe_in)

    def accept() -> None:
        while True:
            threading.Thread(target=answer, args=(listener.accept()[0],), daemon=True).start()

    listener = socket.create_server((HOST, 0), backlog=512)
    threading.Thread(target=accept, daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    for _ in sys.stdin:
        print([len(requests), sum(sent)], flush=True)
        requests.clear()
        sent.clear()


if __name__ == "__main__":
    _relay(int(sys.argv[1]), float(sys.argv[2]))
