"""The scheduler of benchmarks/accelerator.py, and a rehearsal of the whole command on a CPU."""

import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import psutil
import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
WORKER_SOURCE = """
import os, subprocess, sys, time

def succeed(worker):
    worker.acquire_machine(worker.options.get("memory_bytes", 0))
    worker.report(value=1)

def fail(worker):
    worker.report(value=2)
    worker.acquire_machine(0)
    raise ValueError("injected failure")

def hang(worker):
    child = subprocess.Popen(["sleep", "60"])
    worker.report(pids=[os.getpid(), child.pid])
    if worker.options["holds_lock"]:
        worker.acquire_machine(0)
    time.sleep(60)

def count(worker):
    while not (worker.directory.parent / "observe" / "exit_code").exists():
        with (worker.directory / "counter").open("a") as file:
            file.write("x")
        time.sleep(0.005)

def observe(worker):
    counter = worker.directory.parent / "count" / "counter"
    while not counter.exists():
        time.sleep(0.01)
    worker.acquire_machine(0)
    time.sleep(0.1)
    size = counter.stat().st_size
    time.sleep(0.2)
    worker.report(increments=counter.stat().st_size - size)

def succeed_later(worker):
    time.sleep(0.3)
    succeed(worker)
"""


@pytest.fixture
def run_tasks(tmp_path, monkeypatch):
    """Runs functions of `WORKER_SOURCE` with their options, and returns every saved result."""
    (tmp_path / "functions.py").write_text(WORKER_SOURCE)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(BENCHMARKS), str(tmp_path)]))
    monkeypatch.syspath_prepend(BENCHMARKS)
    scheduler = importlib.import_module("harness.scheduler")
    monkeypatch.setattr(scheduler, "get_free_gpu_memory", lambda: 100)

    def run(options_by_name, *, timeout=30, lock_timeout=30, job_count=4):
        tasks = [scheduler.Task(n, f"functions:{n}", options_by_name[n]) for n in options_by_name]
        saved = []
        options = {"job_count": job_count, "lock_timeout": lock_timeout}
        scheduler.Scheduler(tasks, tmp_path, save_results=saved.append, **options).run(timeout)
        return saved

    return run


def assert_exited(pids):
    for pid in filter(psutil.pid_exists, pids):
        end_time = time.monotonic() + 5
        try:
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < end_time
                time.sleep(0.01)
        except psutil.NoSuchProcess:
            pass


def test_failure_keeps_partial_results_and_releases_the_lock(run_tasks):
    saved = run_tasks({"fail": {}, "succeed": {}})
    results = saved[-1]
    assert (results["fail"]["status"], results["fail"]["value"]) == ("failed", 2)
    assert "injected failure" in results["fail"]["log_tail"]
    assert (results["succeed"]["status"], results["succeed"]["value"]) == ("ok", 1)
    assert [result["status"] for result in saved[0].values()].count("running") == 1


def test_lock_timeout_kills_the_holder_and_its_subprocess(run_tasks):
    results = run_tasks({"hang": {"holds_lock": True}, "succeed_later": {}}, lock_timeout=0.7)[-1]
    assert (results["hang"]["status"], results["succeed_later"]["status"]) == ("timeout", "ok")
    assert_exited(results["hang"]["pids"])


def test_deadline_kills_running_workers(run_tasks):
    start_time = time.monotonic()
    results = run_tasks({"hang": {"holds_lock": False}, "succeed": {}}, timeout=1.5, job_count=1)[
        -1
    ]
    assert time.monotonic() - start_time < 10
    assert [result["status"] for result in results.values()] == ["deadline", "not started"]
    assert_exited(results["hang"].get("pids", []))


def test_other_workers_are_suspended_during_timing(run_tasks):
    results = run_tasks({"count": {}, "observe": {}})[-1]
    assert results["observe"]["increments"] == 0
    assert results["count"]["status"] == "ok"


def test_worker_that_exceeds_free_memory_runs_last(run_tasks):
    results = run_tasks({"succeed": {"memory_bytes": 101}, "succeed_later": {}})[-1]
    assert results["succeed"]["status"] == "ok"
    assert results["succeed"]["timeline"]["locked"] >= results["succeed_later"]["timeline"]["ended"]


def test_gpu_trace_is_summed_by_category(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    names = ["nvjet_tst_128x256", "cudnn_generated_sdpa_sm90_wgmma", "loop_add_fusion_3"]
    events = "".join(f"events {{metadata_id: {n} duration_ps: {n * 10**9}}}" for n in (1, 2, 3, 3))
    lines = "".join(f'lines {{name: "{name}" {events}}}' for name in ("Stream #7", "XLA Ops"))
    metadata = "".join(
        f'event_metadata {{key: {n} value {{id: {n} name: "{name}"}}}}'
        for n, name in enumerate(names, 1)
    )
    text = f'planes {{name: "/device:GPU:0" {lines} {metadata}}}'
    serialized = jax.profiler.ProfileData.text_proto_to_serialized_xspace(text)
    (tmp_path / "host.xplane.pb").write_bytes(serialized)
    hlo_text = '  %loop_add_fusion.3 = bf16[8,4]{1,0} fusion(%x), metadata={op_name="mlp/add"}'
    summary = importlib.import_module("harness.kernels").summarize_trace(tmp_path, hlo_text)
    assert summary["category_ms"] == {"matmul": 1, "attention": 2, "other": 6}
    assert summary["groups"]["loop_add_fusion"] == 6
    assert (summary["slowest"][0]["calls"], summary["slowest"][0]["source"]) == (
        2,
        "bf16[8,4] mlp/add",
    )


@pytest.mark.slow
@pytest.mark.parametrize("has_peers", [False, True])
def test_rehearsal_on_cpu(tmp_path, has_peers):
    if has_peers:
        pytest.importorskip("torch", reason="PyTorch comes with the peers extra")
    cases = ["gpt-small", "xlnet-base:memory=24", "finetune", "generate", "embed", "fasttext"]
    options = ["--cases", "bert-base"] if has_peers else ["--no-peers", "--cases", *cases, "tests"]
    path = tmp_path / "results.json"
    process = subprocess.run(
        [sys.executable, BENCHMARKS / "accelerator.py", "--tiny", "--out", path, *options],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    results = json.loads(path.read_text())["cases"]
    for name in ["bert-base"] if has_peers else cases[:2]:
        assert results[name]["losses"][-1] < results[name]["losses"][0]
        assert sum(results[name]["kernels"]["category_ms"].values()) > 0
        assert f"{results[name]['tokens_per_second']:,.0f}" in process.stdout
    if has_peers:
        assert results["bert-base.peer"]["graph_count"] == 1
        assert results["bert-base.peer"]["tokens_per_second"] > 0
