"""Forked workers for the tests of the cache, in a process that has neither threads nor torch."""

import hashlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import filelock  # noqa: F401

import pt2kit.container.cache.fetching
import pt2kit.container.remote  # noqa: F401
from pt2kit.container import atomic_output, open_container
from pt2kit.container.cache.folder import Cache
from pt2kit.container.mapping import map_file
from pt2kit.container.pinning import pin_of


def forked(work, *arguments):
    if (child := os.fork()) == 0:
        try:
            work(*arguments)
            os._exit(0)
        finally:
            os._exit(1)
    return child


def opened(url, sha256):
    return open_container(url, pin=pin_of(sha256, None))


def together(url, *pins):
    """Start a worker for each pin at once. Each prints which file it maps."""
    gate, opener = os.pipe()

    def work(sha256):
        os.close(opener)
        os.read(gate, 1)
        container = opened(url, sha256 or None)
        assert map_file(container) is not None
        os.write(1, b"%d\n" % os.fstat(container.source.fileno()).st_ino)

    children = [forked(work, pin) for pin in pins]
    os.close(opener)
    assert not any(os.waitpid(child, 0)[1] for child in children)


def kills(url, count, *paths):
    """Kill downloads and prunes at random points, and load after each kill."""
    versions = [Path(path).read_bytes() for path in paths]
    cache = Cache(os.environ["PT2KIT_CACHE_DIR"])
    chance = random.Random(0)
    killed = {"download": 0, "prune": 0}
    longest = {"download": 0.05, "prune": 0.005}
    while sum(killed.values()) < int(count):
        data = chance.choice(versions)
        with atomic_output(url) as out:
            out.write(data)
        pins = [None, hashlib.sha256(data).hexdigest()]
        kind = chance.choice(["download", "download", "prune"])
        if kind == "prune":
            child = forked(cache.prune, chance.randrange(2 * len(data)))
        else:
            child = forked(opened, url, chance.choice(pins))
        time.sleep(chance.uniform(0, longest[kind]))
        os.kill(child, signal.SIGKILL)
        status = os.waitpid(child, 0)[1]
        assert status in (0, signal.SIGKILL)
        killed[kind] += bool(status)
        longest[kind] *= 1.05 if status else 0.8  # So the kills cover the work on any machine.
        with opened(url, chance.choice(pins)) as container:
            assert container.source.read(0, container.size) == data
        cache.prune(chance.randrange(3 * len(data)))
    print(json.dumps(killed))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
