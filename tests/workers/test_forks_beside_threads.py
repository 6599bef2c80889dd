"""A worker may be forked while another thread of the script is anywhere in Potluck's code."""

import multiprocessing
import os
import threading

from potluck._fingerprint import fingerprint


def test_a_child_can_take_a_fingerprint_that_another_thread_was_taking(monkeypatch):
    """The thread is held where a fingerprint looks for secrets in the environment."""
    is_inside, may_go_on, items = threading.Event(), threading.Event(), type(os.environ).items

    def held_items(environment):
        if threading.current_thread() is thread:
            is_inside.set()
            may_go_on.wait()
        return items(environment)

    monkeypatch.setattr(type(os.environ), "items", held_items)
    thread = threading.Thread(target=fingerprint, args=[{"folder": "photos"}])
    child = multiprocessing.Process(target=fingerprint, args=[{"folder": "photos"}])
    thread.start()
    try:
        assert is_inside.wait(60)
        child.start()
        child.join(60)
        assert child.exitcode == 0
    finally:
        may_go_on.set()
        thread.join()
        if child.is_alive():
            child.kill()
