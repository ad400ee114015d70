"""Thread and fork safety of `Network`, and thread allocation."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import keras_mmunfold as mm
from keras_mmunfold.inference import network
from keras_mmunfold.inference.network import open_network
from keras_mmunfold.inference.threads import get_thread_count, get_worker_slot, prefetch_map

FORK_SCRIPT = """import os, signal, sys, threading, numpy as np, keras_mmunfold as mm
from keras_mmunfold.inference import network
mm.set_threads(2)
guide = np.random.default_rng(0).random((96, 96, 3), np.float32)
def upscale_image(): return mm.upscale(guide[::4, ::4, 0], guide)
expected, entered, forked = upscale_image(), threading.Event(), threading.Event()

def block_thread(frame, event, argument):  # Blocks the thread entered the LiteRT call.
    if frame.f_code.co_name == "__call__" and "ai_edge_litert" in frame.f_code.co_filename:
        entered.set()
        forked.wait()

threading.settrace(block_thread)
threading.Thread(target=upscale_image).start()
assert entered.wait(60)
threading.settrace(None)
if not (child_pid := os.fork()):
    signal.alarm(60)
    sys.exit(int(not np.allclose(upscale_image(), expected, atol=1e-5)))
forked.set()
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_process_forked_during_inference_runs_and_exits():
    subprocess.run([sys.executable, "-c", FORK_SCRIPT], check=True)


def test_set_threads_applies_to_open_network(monkeypatch):
    mm.set_threads(None)
    loaded_network, recorded_counts = open_network("paper-nir-x4"), []
    images = {"target": np.ones((4, 4, 1)), "guide": np.ones((16, 16, 3))}
    expected, interpreter_class, default_count = (
        loaded_network(**images),
        network.Interpreter,
        get_thread_count(),
    )

    def create_interpreter_spy(**options):
        recorded_counts.append(options["num_threads"])
        return interpreter_class(**options)

    monkeypatch.setattr(network, "Interpreter", create_interpreter_spy)
    for requested_count in (default_count + 1, None):
        mm.set_threads(requested_count)
        np.testing.assert_allclose(loaded_network(**images), expected, atol=1e-5)
    assert recorded_counts == [default_count + 1, default_count]
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(loaded_network))(**images), expected, atol=1e-5
    )
    with pytest.raises(mm.InputError, match="threads is 0"):
        mm.set_threads(0)


@pytest.mark.parametrize("thread_count", [1, 2])
def test_prefetch_map_preserves_order_and_stops_on_error(thread_count):
    mm.set_threads(thread_count)
    started_items = []

    def divide_by(item):
        started_items.append(item)
        return 60 // item

    assert list(prefetch_map(divide_by, range(1, 7))) == [60, 30, 20, 15, 12, 10]
    with pytest.raises(ZeroDivisionError):
        list(prefetch_map(divide_by, range(-2, 99)))
    assert max(started_items[6:]) <= 4


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_default_thread_count_follows_cpu_affinity():
    code = """import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from keras_mmunfold.inference import threads; assert threads.get_thread_count() == 1"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("thread_count", "expected"), [(1, 1), (2, 1), (6, 2), (16, 4)])
def test_prefetch_map_divides_the_threads_among_its_workers(thread_count, expected):
    mm.set_threads(thread_count)
    slots = set(prefetch_map(lambda _: get_worker_slot(), range(20)))
    assert {count for _, count in slots} == {expected}
    assert len(slots) * expected <= thread_count
    assert get_worker_slot() == (0, thread_count)
