"""Calls in processes of their own, since cases register operators and types for good."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import forkserver
from pathlib import Path

import pytest

#: Windows cannot fork, and the system libraries that torch uses on macOS do not survive it.
FORKS = sys.platform not in ("win32", "darwin")


def start_fork_server():
    multiprocessing.set_forkserver_preload(["round_trips.warm_up"])
    with pytest.MonkeyPatch.context() as patch:
        # The server of older Pythons does not inherit sys.path, and ignores a failed preload.
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")  # CUDA does not survive a fork either.
        forkserver.ensure_running()


def in_fresh_process(function, *args):
    if FORKS:
        start_fork_server()
    return call("forkserver" if FORKS else "spawn", function, args, timeout=600)


class Worker:
    """One process for call after call. Without fork, each new one takes many seconds to start."""

    def __init__(self):
        self._pool = None

    def call(self, function, *args):
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(function, *args).result(timeout=600)
        except BaseException:
            self.close()
            raise

    def close(self):
        if self._pool is not None:
            for process in self._pool._processes.values():  # One that hangs would block the exit.
                process.kill()
            self._pool.shutdown()
            self._pool = None


def in_copy_of_this_process(function, *args):
    return call("fork", function, args, timeout=120)


def answer(pipe, function, args):
    pipe.send(function(*args))


def call(method, function, args, timeout):
    context = multiprocessing.get_context(method)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=answer, args=(sender, function, args))
    process.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            raise TimeoutError(f"no result after {timeout} s")
        return receiver.recv()
    except (EOFError, BrokenPipeError):
        process.join()
        raise ChildProcessError(f"exited with status {process.exitcode}") from None
    finally:
        receiver.close()
        process.kill()
        process.join()
