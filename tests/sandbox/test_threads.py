"""Checks that overlap, nest or run beside other threads."""

import random
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fxlint
from fxlint.sandbox import lock
from fxlint.sandbox.isolation import sandboxed


def check(model):
    assert fxlint.check(model, (torch.ones(2),)).error is None


def compare(model):
    assert fxlint.compare(model, lambda x: x / x.sum(), (torch.ones(2),), edges=False).equivalent


def confirm(model):
    assert any(each.confirmed for each in fxlint.check(model, (torch.ones(2),), confirm=True).findings)


def risky(x):
    return x / x.sum()


def process_state():
    return (
        torch.initial_seed(),
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        list(warnings.filters),
        torch.get_default_dtype(),
        torch.is_anomaly_enabled(),
        torch.compile,
        sys.stdout,
    )


def in_threads(*functions):
    """Daemons, so that a deadlock fails the test instead of hanging it."""
    errors = []

    def run(function):
        try:
            function()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(each,), daemon=True) for each in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
        assert not thread.is_alive()
    if errors:
        raise errors[0]


@pytest.fixture
def unchanged_process():
    # Libraries add warning filters, and draw random numbers, when they are first imported.
    str(fxlint.check(risky, (torch.ones(2),)))
    confirm(risky)
    compare(risky)
    torch.manual_seed(123)
    before = process_state()
    yield
    assert process_state() == before


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(lock, "_IDLE_SECONDS", 0.2)


@pytest.mark.parametrize("ask", [check, compare, confirm])
@pytest.mark.usefixtures("unchanged_process", "impatient")
def test_overlapping_calls_leave_the_process_as_it_was(ask):
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def call(started, awaited):
        def model(x):
            started.set()
            awaited.wait(20)
            return risky(x)

        ask(model)

    def first():
        call(first_in, second_in)
        first_out.set()

    def second():
        first_in.wait(20)
        call(second_in, first_out)

    in_threads(first, second)


@pytest.mark.usefixtures("unchanged_process", "impatient")
def test_a_block_that_ends_before_the_one_that_overtook_it_is_still_undone():
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def first():
        with sandboxed(mute=True):
            first_in.set()
            assert second_in.wait(20)
        first_out.set()

    def second():
        first_in.wait(20)
        with sandboxed(mute=True):
            second_in.set()
            assert first_out.wait(20)

    in_threads(first, second)


@pytest.mark.usefixtures("unchanged_process")
def test_checks_of_one_model_take_turns():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Dropout())
    x = torch.ones(3, 2).cumsum(0)
    torch.manual_seed(123)

    def report(eval):
        return str(fxlint.check(model, (x,), eval=eval))

    modes = [True, False] * 3
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(report, modes)) == list(map(report, modes))
    assert all(each.training for each in model.modules())
    assert model[1].num_batches_tracked == 0


@pytest.mark.usefixtures("unchanged_process")
def test_a_checked_model_may_start_a_check():
    def model(x):
        check(torch.tanh)
        return x + 1

    in_threads(lambda: check(model))


def join(thread):
    thread.join()


def sleep_until_done(thread):
    while thread.is_alive():
        time.sleep(0.02)


def spin_until_done(thread):
    while thread.is_alive():
        pass


@pytest.mark.parametrize("wait", [join, sleep_until_done, spin_until_done])
@pytest.mark.usefixtures("unchanged_process", "impatient")
def test_a_checked_model_may_wait_for_a_thread_that_starts_a_check(wait, monkeypatch):
    if wait is spin_until_done:
        monkeypatch.setattr(lock, "_MOST_SECONDS", 0.5)
    done = threading.Event()

    def model(x):
        thread = threading.Thread(target=lambda: (check(torch.tanh), done.set()), daemon=True)
        thread.start()
        wait(thread)
        return x + 1

    in_threads(lambda: check(model))
    assert done.is_set()


def test_other_threads_keep_their_warnings_output_and_grad_mode(capsys):
    def speak(text):
        warnings.warn(text, stacklevel=1)
        print(text)
        return torch.is_grad_enabled()

    with ThreadPoolExecutor(1) as other, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        other.submit(torch.set_grad_enabled, False).result()
        with sandboxed(mute=True):
            assert speak("inside")
            assert not other.submit(speak, "outside").result()
    assert [str(each.message) for each in caught] == ["outside"]
    assert capsys.readouterr().out == "outside\n"
