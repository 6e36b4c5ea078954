"""Running a function in a forked child, where caps and audit hooks cannot outlive it."""

import gc
import os
import pickle
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest

_FORKS = hasattr(os, "fork") and os.path.exists("/proc/self/status")
needs_fork = pytest.mark.skipif(not _FORKS, reason="needs fork and rlimits, as on Linux")


def fork():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About torch's idle threads.
        return os.fork()


def in_child(function, *args, seconds=120, megabytes=1024):
    """What `function` returns, within so much more CPU time and memory than is in use now.

    Without fork it runs here, with no caps.
    """
    if not _FORKS:
        with mock.patch.object(sys, "meta_path", list(sys.meta_path)):  # This ends any Watch.
            return function(*args)
    source, sink = os.pipe()
    if not (pid := fork()):
        try:
            with open(sink, "wb") as out:
                out.write(pickle.dumps(_outcome(function, args, seconds, megabytes)))
        finally:
            os._exit(0)
    os.close(sink)
    with open(source, "rb") as pipe:
        data = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code == 0 and data, f"the child crashed or ran out of CPU time (exit code {code})"
    failure, result = pickle.loads(data)
    assert failure is None, failure
    return result


def _outcome(function, args, seconds, megabytes):
    import resource
    import signal

    import torch

    torch.set_num_threads(1)  # The parent's pool of threads did not come along.
    gc.freeze()  # One pass over the parent's objects can take a second.
    in_use = int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + (megabytes << 20),) * 2)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return None, function(*args)
    except BaseException:
        return traceback.format_exc(), None
