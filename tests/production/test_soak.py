from benchmarks.soak.run import soak


def test_a_short_soak_gives_each_request_one_ending_and_leaks_nothing(tmp_path):
    # So long a drain would outlast the test, if an idle server waited for it.
    outcome = soak(tmp_path, 300, seed=1, flags=["--drain-seconds=3600"])
    assert outcome.faults == []
    assert outcome.endings.keys() >= {"length", "cancelled", "timeout", "refused"}
    assert min(outcome.preemptions, outcome.reloads) > 0
    settled, last = outcome.usage[3], outcome.usage[-1]
    assert last.mebibytes < settled.mebibytes + 60
    assert last.threads <= settled.threads + 12  # gRPC's pools come and go
    assert last.descriptors <= settled.descriptors + 12
