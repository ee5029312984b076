from functools import partial

import pytest

# A constant rate keeps the length of a run out of its step, so one compiled step serves many tests.
STEADY = {"schedule.shape": "constant", "schedule.warmup": 0}


@pytest.fixture(scope="session")
def steady(train):
    return partial(train, **STEADY)


@pytest.fixture(scope="session")
def steady_words(train_words):
    flags = [f"--{name}={value}" for name, value in STEADY.items()]
    return lambda out, *more: train_words(out, *flags, *more)
