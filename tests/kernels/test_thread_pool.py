"""The engine's own threads. Each test has a fresh process, which has no other threads and no PyTorch."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = """
import ctypes, os, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from briskbert.backends.engine import session as engine, threads
from briskbert.config.sections import DeviceOptions
from briskbert.data.examples import Example, collate
from briskbert.families.bert import BERT
from briskbert.spec.heads import NO_HEAD
from briskbert.spec.model import ModelSpec

threads.BARRIER_INSTRUCTIONS = 1  # so that this tiny model gets every thread
spec = ModelSpec(BERT, NO_HEAD, vocab_length=99, hidden_size=64, ff_size=128, num_layers=2, attention_heads=4)
rng = np.random.default_rng(0)
weights = {name: rng.standard_normal(tensor.shape, np.float32) / 5 for name, tensor in spec.tensors.items()}
batches = [collate([Example(np.arange(n) % 99, np.zeros(n, np.int64))]) for n in (1, 7, 40, 130)]

def session_of(threads):
    return engine.open_session(DeviceOptions(dtype="INT8", threads=threads), spec, weights)

def answers(session):
    return [session.infer(batch)["hidden"].tobytes() for batch in batches]

def workers():
    return set(os.listdir("/proc/self/task")) - {str(thread.native_id) for thread in threading.enumerate()}

def answer_forever(session):
    started = threading.Event()
    def loop():
        while answers(session):
            started.set()
    threading.Thread(target=loop, daemon=True).start()
    started.wait()

right = answers(session_of(1))
"""


def run(script):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_an_answer_needs_neither_pytorch_nor_openmp():
    run("""
        assert answers(session_of(2)) == right and "torch" not in sys.modules
        libraries = Path("/proc/self/maps").read_text()
        assert "libengine.so" in libraries and "libgomp" not in libraries and "libomp" not in libraries
    """)


def test_threads_start_when_needed_and_sleep_when_idle():
    run("""
        session = session_of(2)
        assert not workers()
        assert answers(session) == right
        (worker,) = workers()

        def activity():
            lines = Path(f"/proc/self/task/{worker}/status").read_text().splitlines()
            return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

        before = None
        while before != activity() or "sleeping" not in before[0]:  # A thread that spun or polled would never settle.
            before = activity()
            time.sleep(0.1)
        assert answers(session) == right and workers() == {worker}
    """)


@pytest.mark.parametrize("cores", [2, 6])
def test_many_callers_share_a_few_threads(cores):
    run(f"""
        engine.usable_cores = lambda: {cores}
        sessions = [session_of(threads) for threads in (1, 2, 3, 7)]
        with ThreadPoolExecutor(12) as callers:
            assert all(answer == right for answer in callers.map(answers, sessions * 20))
            assert 6 <= len(workers()) <= 6 * {cores} // 2
    """)


def test_a_child_answers_though_it_was_forked_during_a_request():
    run("""
        session = session_of(2)
        for _ in range(3):  # One runs a request while the others wait for their turn.
            answer_forever(session)
        for _ in range(10):
            if not (child := os.fork()):
                os._exit(0 if answers(session) == right and len(os.listdir("/proc/self/task")) == 2 else 1)
            assert os.waitpid(child, 0)[1] == 0
        assert answers(session) == right
    """)


def test_the_process_exits_during_a_request():
    run("answer_forever(session_of(2))")


def test_a_request_goes_on_with_the_threads_that_the_system_grants():
    run("""
        def set_default_stack(size):
            libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
            libc.pthread_attr_init(attributes)
            libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(size))
            assert libc.pthread_setattr_default_np(attributes) == 0

        for granted in 0, 1:
            set_default_stack(2**60)  # No such thread can start.
            assert answers(session_of(4)) == right and len(workers()) == granted
            set_default_stack(2**23)
            assert answers(session_of(2)) == right and len(workers()) == 1
    """)
