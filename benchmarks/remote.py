"""A gigabyte in 300 tensors, from an S3 server that answers each request 30 ms late."""

from __future__ import annotations

import http.client
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import torch
from measure import MIB, Row, best_of_seven, milliseconds
from s3_server import BUCKET, serving

import pt2kit
from pt2kit.container.bulk import populate

DELAY, TENSORS = 0.03, 300
ARCHIVE, CHECKPOINT = f"s3://{BUCKET}/model.pt2", f"s3://{BUCKET}/model.safetensors"
#: The size of a range in MiB, and how many run at once. The fastest of these is the peer.
BARE = ((8, 16), (8, 32), (16, 16), (32, 16))


class Weights(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        count = 1024 * MIB // 4 // TENSORS
        self.weights = torch.nn.ParameterList(torch.randn(count) for _ in range(TENSORS))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + sum(weight[0] for weight in self.weights)


def bare_ranges(url: str, size: int, part: int, threads: int) -> torch.Tensor:
    """The floor: from sockets straight into one tensor, with nothing opened, parsed or checked."""
    where, own = urlsplit(url), threading.local()
    flat = torch.empty(size, dtype=torch.uint8)
    view = memoryview(flat.numpy())

    def fetch(start: int) -> None:
        if not hasattr(own, "connection"):
            own.connection = http.client.HTTPConnection(where.netloc)
        piece = view[start : start + part]
        wanted = {"Range": f"bytes={start}-{start + len(piece) - 1}"}
        own.connection.request("GET", f"{where.path}?{where.query}", headers=wanted)
        populate(piece)
        if own.connection.getresponse().readinto(piece) != len(piece):
            raise ConnectionError("a range is short")

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fetch, range(0, size, part)))
    return flat


def streamed() -> dict[str, torch.Tensor]:
    """A server would still have to copy these out of the streamer's buffer."""
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(CHECKPOINT)
        return dict(streamer.get_tensors())


def remote(folder: Path, repeats: int) -> Iterator[Row]:
    import s3fs
    from safetensors.torch import save_file

    model, local, out = Weights(), folder / "model.pt2", folder / "out"
    pt2kit.save(torch.export.export(model, (torch.ones(1),)), local)
    save_file(model.state_dict(), folder / "model.safetensors")
    with torch.device("meta"):
        empty = torch.export.export(Weights(), (torch.ones(1),))
    size = local.stat().st_size
    with serving(folder, DELAY) as s3:
        for url in (ARCHIVE, CHECKPOINT):
            file = folder / url.rpartition("/")[2]
            s3fs.S3FileSystem(endpoint_url=s3.direct).put_file(str(file), url)
        loaded = pt2kit.load_module(ARCHIVE).state_dict()
        torch.testing.assert_close(loaded, model.state_dict(), rtol=0, atol=0)
        del model, loaded
        signed = s3fs.S3FileSystem().sign(ARCHIVE, 3600)
        calls = {"ours": partial(pt2kit.load_module, ARCHIVE), "Run:ai": streamed}
        calls |= {f"{p}x{n}": partial(bare_ranges, signed, size, p * MIB, n) for p, n in BARE}
        times = best_of_seven(calls)
        floor = min(times[f"{part}x{threads}"] for part, threads in BARE)
        yield Row("load_module, 1 GiB from S3", times["ours"], floor, "bare ranges")
        yield Row("load_module, 1 GiB from S3", times["ours"], times["Run:ai"], "Run:ai")
        tools: dict[str, Callable[[], object]] = {
            "load_module": calls["ours"],
            "load": lambda: pt2kit.load(ARCHIVE),
            "load with sha256": partial(pt2kit.load, ARCHIVE, sha256=_sha256(local)),
            "verify": lambda: pt2kit.verify(ARCHIVE),
            "fingerprint": lambda: pt2kit.fingerprint(ARCHIVE, weights=True),
            "diff": lambda: pt2kit.diff(ARCHIVE, local),
            "convert": lambda: pt2kit.convert(ARCHIVE, out),
            "merge": lambda: pt2kit.merge({"a": ARCHIVE, "b": local}, out),
            "set_extra": lambda: pt2kit.set_extra(ARCHIVE, out, "note", "text"),
            "export_weights": lambda: pt2kit.export_weights(ARCHIVE, out),
            "replace_weights": lambda: pt2kit.replace_weights(local, CHECKPOINT, out),
            "save with weights": lambda: pt2kit.save(empty, out, weights=CHECKPOINT),
        }
        for name, call in tools.items():
            s3.traffic()
            elapsed, (requests, sent) = milliseconds(call), s3.traffic()
            label = f"{name}: {requests} requests, {elapsed:.0f} ms"
            yield Row(label, sent / MIB, size / MIB, "the file", "MiB")


def _sha256(path: Path) -> str:
    import hashlib

    return hashlib.sha256(path.read_bytes()).hexdigest()
