"""The thread that writes behind its caller."""

import threading

import pytest

from pt2kit.container import threads
from pt2kit.container.threads import in_background


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


def test_items_arrive_in_order_and_few_wait():
    seen, lags = [], []
    with in_background(lambda item: seen.append((item, threading.get_ident())), 2) as hand_over:
        for item in range(500):
            hand_over(item)
            lags.append(item + 1 - len(seen))
    assert [item for item, _ in seen] == list(range(500)) and max(lags) <= 2
    assert threading.get_ident() not in dict(seen).values()


@pytest.mark.parametrize("failing", [0, 50, 99])
def test_an_error_reaches_the_caller_and_nothing_follows_it(failing):
    seen = []

    def consume(item):
        if item == failing:
            raise OSError("the disk is full")
        seen.append(item)

    with pytest.raises(OSError, match="full"), in_background(consume, 2) as hand_over:
        for item in range(100):
            hand_over(item)
    assert seen == list(range(failing))


def test_an_interrupt_ends_the_thread():
    with pytest.raises(KeyboardInterrupt), in_background(print, 2) as hand_over:
        hand_over(1)
        raise KeyboardInterrupt


def test_the_caller_does_the_work_where_no_thread_can_start(monkeypatch):
    monkeypatch.setattr(threads, "_start", lambda work: None)
    seen = []
    with in_background(seen.append, 2) as hand_over:
        hand_over(1)
        assert seen == [1]
