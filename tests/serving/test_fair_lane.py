import threading
from functools import partial

from draftgate.serving.fair_lane import FairLane


def test_keys_take_turns_and_each_keeps_its_own_order():
    lane, go, done = FairLane("test"), threading.Event(), []
    lane.submit("flood", "first", go.wait)
    for key, number in [("flood", 1), ("flood", 2), ("flood", 3), ("other", 1), ("other", 2)]:
        lane.submit(key, str(number), partial(done.append, f"{key} {number}"))
    assert (lane.ids_of("flood"), lane.ids_of(None)) == (["first", "1", "2", "3"], [])
    go.set()
    lane.close()
    assert done == ["other 1", "flood 1", "other 2", "flood 2", "flood 3"]
    assert lane.ids_of("flood") == []
