import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType

from pretrain.models.axes import AXES
from pretrain.models.compute import Compute
from pretrain.training.muon import muon
from pretrain.training.sharding import make_mesh, shardings_of, with_shardings


def update_on(shape, layers):
    """The update of one kernel, and each device's operations for it."""
    optimizer = muon(0.9, 0.1, Compute())
    mesh = make_mesh(shape, jax.devices("cpu")[: math.prod(shape)])
    params = {"kernel": np.random.default_rng(0).normal(size=(layers, 128, 64)).astype("float32")}
    shardings = shardings_of(with_shardings(params, mesh))
    step = jax.jit(lambda p: optimizer.update(p, optimizer.init(p), p)[0], out_shardings=shardings)
    with jax.set_mesh(mesh):
        params = jax.device_put(params, shardings)
        compiled = step.lower(params).compile()
        return compiled(params)["kernel"], compiled.cost_analysis()["flops"]


@pytest.mark.parametrize(
    ("shape", "layers", "share"), [((8, 1, 1), 6, 1 / 6), ((2, 2, 2), 3, 1 / 3)]
)
def test_devices_share_the_work_and_find_the_update_of_one(shape, layers, share):
    (alone, whole), (together, each) = update_on((1, 1, 1), layers), update_on(shape, layers)
    np.testing.assert_allclose(together, alone, atol=1e-4)
    assert each < 1.3 * share * whole


def test_devices_beyond_the_layers_add_no_traffic():
    mesh = AbstractMesh((256, 1, 1), AXES, (AxisType.Auto,) * 3)
    optimizer, params = muon(0.9, 0.1, Compute()), {"kernel": np.ones((2, 24, 40), "float32")}
    with jax.sharding.use_abstract_mesh(mesh):
        jaxpr = jax.make_jaxpr(lambda p: optimizer.update(p, optimizer.init(p), p))(params)
    assert max(map(int, re.findall(r"\[(\d+),24,40\]", str(jaxpr)))) == 2
