import jax

from pretrain.training.compiler_options import get_compiler_options


def test_several_gpus_overlap_their_collectives():
    assert get_compiler_options("gpu", 8)["optimization_level"] == jax.CompilerEffortLevel.O1
    assert "optimization_level" not in get_compiler_options("gpu", 1)
    assert get_compiler_options("tpu", 8) == {}


def test_options_that_the_user_has_set_are_left_alone(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    jax.config.update("jax_optimization_level", "O0")
    try:
        assert get_compiler_options("gpu", 8) == {"xla_gpu_dot_merger_threshold_mb": 0}
    finally:
        jax.config.update("jax_optimization_level", "UNKNOWN")
