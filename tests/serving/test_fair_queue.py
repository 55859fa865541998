import threading
from functools import partial

from draftgate.serving.fair_queue import FairQueue


def test_keys_take_turns_and_each_keeps_its_own_order():
    queue, go, done = FairQueue("test"), threading.Event(), []
    queue.submit("flood", "first", go.wait)
    for key, number in [("flood", 1), ("flood", 2), ("flood", 3), ("other", 1), ("other", 2)]:
        queue.submit(key, str(number), partial(done.append, f"{key} {number}"))
    assert (queue.ids_of("flood"), queue.ids_of(None)) == (["first", "1", "2", "3"], [])
    go.set()
    queue.close()
    assert done == ["other 1", "flood 1", "other 2", "flood 2", "flood 3"]
    assert queue.ids_of("flood") == []
