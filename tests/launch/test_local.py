import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

TRAINER = """
import json, os, signal, sys, time
index = int(sys.argv[-1].partition("=")[2])
signal.signal(signal.SIGINT, lambda *_: (time.sleep(index / 2), print("saved"), sys.exit(130)))
told = [index, os.getpid(), sys.argv[1:], os.environ["CUDA_VISIBLE_DEVICES"]]
os.write(1, (json.dumps(told) + "\\n").encode())
action = sys.argv[1].split(",")[index]
time.sleep(100) if action == "wait" else sys.exit(int(action))
"""


@pytest.fixture
def local(python, checkout):
    (checkout / "pretrain/__init__.py").touch()
    (checkout / "pretrain/__main__.py").write_text(TRAINER)
    return lambda *words: python("-m", "launch.local", *words)


def test_each_process_gets_the_words_its_place_and_its_own_gpus(local, ended, cloud):
    cloud.machine_environment["CUDA_VISIBLE_DEVICES"] = "4,5,6,7"
    told = sorted(map(json.loads, ended(local("2", "--", "0,0", "it's $a")).splitlines()))
    assert [gpus for *_, gpus in told] == ["4,5", "6,7"]
    coordinator = told[0][2][2]
    assert coordinator.startswith("--coordinator=127.0.0.1:")
    for index, _, words, _ in told:
        assert words == [
            "0,0",
            "it's $a",
            coordinator,
            "--num-processes=2",
            f"--process-id={index}",
        ]
    assert "cannot be divided" in ended(local("3", "--", "0,0,0"), 1)


def test_a_failure_stops_the_others_and_is_the_status(local, ended):
    told = [json.loads(line) for line in ended(local("3", "--", "75,wait,1"), 1).splitlines()]
    assert not any(psutil.pid_exists(pid) for _, pid, *_ in told)


def test_ctrl_c_lets_every_process_save(local, ended):
    # A shell's `&` has SIGINT ignored, which the launcher would inherit and respect.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    job = local("2", "--", "wait,wait")
    signal.signal(signal.SIGINT, before)
    job.stdout.readline(), job.stdout.readline()
    job.send_signal(signal.SIGINT)
    assert ended(job, 130).count("saved") == 2


@pytest.mark.slow
def test_the_real_trainer_runs_in_two_processes(train_words, metrics_of, tmp_path):
    command = [sys.executable, "-m", "launch.local", "2", "--"]
    words = train_words(tmp_path / "run", "--steps=3")
    subprocess.run([*command, *words], cwd=Path(__file__).parents[2], check=True, timeout=240)
    assert metrics_of(tmp_path / "run")[-1]["step"] == 3
