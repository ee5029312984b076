import threading
import time

import numpy as np
import pytest

from pretrain.training.feed import numbered, prefetch
from pretrain.training.sharding import own_mesh

BATCHES = [numbered(2, step) for step in range(12)]


@pytest.mark.parametrize("worker_count", [1, 2, 4])
def test_batches_keep_their_order_and_an_error_is_raised_in_its_turn(worker_count):
    def read(rows):
        if rows[0] == 18:
            raise ValueError("batch 9")
        time.sleep(0.02 * (rows[0] % 4 == 0))
        return {"tokens": np.array(rows)}

    batches = prefetch(read, BATCHES, own_mesh(), worker_count)
    assert [next(batches)["tokens"].tolist() for _ in range(9)] == list(map(list, BATCHES[:9]))
    with pytest.raises(ValueError, match="batch 9"):
        next(batches)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("prefetch")]


def test_the_first_batch_is_read_alone_and_the_others_concurrently():
    events, barrier = [], threading.Barrier(2, timeout=30)

    def read(rows):
        if rows[0] == 0:
            time.sleep(0.05)
        events.append(rows[0])
        if rows[0]:
            barrier.wait()
        return {"tokens": np.array(rows)}

    assert len(list(prefetch(read, BATCHES[:5], own_mesh(), worker_count=2))) == 5
    assert events[0] == 0


def test_an_error_in_the_first_batch_does_not_block_the_other_workers():
    def read(rows):
        raise ValueError(f"row {rows[0]}")

    with pytest.raises(ValueError, match="row 0"):
        next(prefetch(read, BATCHES, own_mesh(), worker_count=4))
