"""Scores on real text, held to the original's, which are in docs/performance.md#fasttext."""

import gzip
import re

import numpy as np
import pytest

import pretrain.fasttext as fasttext

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cooking(shared_data, write):
    text = gzip.decompress((shared_data / "cooking/cooking.stackexchange.txt.gz").read_bytes())
    lines = re.sub(r"([.\\!?,'/()])", r" \1 ", text.decode()).lower().split("\n")[:-1]
    return write(lines[:-3000]), write(lines[-3000:])


@pytest.mark.parametrize("backend", ["numba", "jax"])
def test_hierarchical_softmax_on_cooking(cooking, backend):
    settings = {"epoch": 100, "lr": 1, "wordNgrams": 3, "loss": "hs", "backend": backend}
    models = (fasttext.train_supervised(cooking[0], seed=seed, **settings) for seed in range(3))
    assert np.mean([model.test(cooking[1])[1] for model in models]) == pytest.approx(0.6, abs=0.01)


def test_one_versus_all_on_cooking(cooking):
    model = fasttext.train_supervised(cooking[0], epoch=150, lr=0.3, wordNgrams=3, loss="ova")
    assert model.test(cooking[1], -1, 0.5)[1:] == pytest.approx((0.698, 0.218), abs=0.015)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "ova", "lr": 2},
        {"loss": "ova", "lr": 1, "backend": "jax"},
        {"loss": "hs", "lr": 1, "backend": "jax", "batch": 512, "epoch": 25},
    ],
)
def test_high_rates_and_large_batches_do_not_overshoot(cooking, settings):
    model = fasttext.train_supervised(cooking[0], wordNgrams=2, **settings)
    assert model.test(cooking[1])[1] > 0.55


def test_neighbours_in_chinese(shared_data, write):
    import rjieba

    text = gzip.decompress((shared_data / "zhwiki/train.txt.gz").read_bytes()).decode()
    path = write(" ".join(rjieba.cut(line)) for line in text.split("\n") if line[:1] not in "<")
    model = fasttext.train_unsupervised(path, minn=1, maxn=2, epoch=10, thread=1)
    groups = [
        "北京 上海 南京 天津",
        "法国 德国 英国 意大利",
        "德國 法國 英國 奧地利",
        "三 四 五 二",
    ]
    groups += ["父亲 母亲 儿子 祖父", "大学 学院 大學 中学", "物理 化学 数学 物理学"]
    found = [
        any(near in kin for _, near in model.get_nearest_neighbors(word, 20))
        for word, *kin in map(str.split, groups)
    ]
    assert sum(found) >= 5  # As many as the original finds.
    assert "物理学院士" not in model
    assert any("物理" in near for _, near in model.get_nearest_neighbors("物理学院士"))
