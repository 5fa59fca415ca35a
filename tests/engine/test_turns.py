import threading
from collections import Counter

from forerun.engine import turns as module
from forerun.engine.turns import Turns


def test_engines_get_equal_time_whatever_their_steps_take(monkeypatch):
    """On a clock that only the steps move."""
    turns, clock, spent, running = Turns(), [0.0], Counter(), []
    monkeypatch.setattr(module, "time", type("Clock", (), {"perf_counter": staticmethod(lambda: clock[0])}))
    steps = {"short": 1.0, "long": 20.0}

    def work(name):
        while clock[0] < 2000:
            turns.before_step(name)
            running.append(name)
            while len(turns._line) < 2 and clock[0] < 2000:  # real steps leave the other time to queue
                pass
            assert running == [name]
            clock[0] += steps[name]
            spent[name] += steps[name]
            running.clear()
            turns.after_step(name, has_more=True)
        turns.leave(name)

    threads = [threading.Thread(target=work, args=(name,)) for name in steps]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert 0.9 < spent["short"] / spent["long"] < 1.1
