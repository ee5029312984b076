"""Runs the GPU tests, and times every family on one GPU beside transformers + PyTorch.

    python benchmarks/accelerator.py [--out results.json] [--cases gpt-small bert-base ...]

A case is `tests`, `finetune`, `generate`, `embed`, `fasttext`, or any recipe. A recipe can have
settings of its own, as in `gpt-small:compute.micro_batch=16,compute.remat=full`, and then has no
peer. Cases are in order of priority. They compile in parallel, and are timed one at a time.

Training has the recipe's defaults, except that gpt-modern-xl has a batch of 64 and no peer. The
peer of fastText's JAX back end is our Numba back end.
"""

import argparse
import importlib.util
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

from harness.scheduler import Scheduler, Task
from harness.summary import PEER_SUFFIX, format_summary
from harness.worker import write_json

BENCHMARKS = Path(__file__).resolve().parent
RECIPES = ["gpt-small", "bert-base", "electra-base", "xlnet-base", "t5-base"]
RECIPES += ["gpt-modern-base", "bert-modern-base", "gpt-modern-xl"]
# For each case: its function, its options, and the options that --tiny replaces.
APPLICATIONS = {
    "finetune": (
        "measure_finetuning",
        {"recipe": "bert-base", "seq_len": 128, "step_count": 150},
        {"recipe": "bert-tiny", "seq_len": 32, "step_count": 20},
    ),
    "generate": (
        "measure_generation",
        {"recipe": "gpt-small", "new_token_count": 128},
        {"recipe": "gpt-tiny", "new_token_count": 16},
    ),
    "embed": (
        "measure_embedding",
        {"recipe": "bert-base", "seq_len": 256, "text_count": 4096},
        {"recipe": "bert-tiny", "seq_len": 48, "text_count": 64},
    ),
    "fasttext": ("measure_fasttext", {"line_count": 4000}, {"line_count": 100}),
}
CORPUS = {"vocab_size": 16384, "character_count": 48_000_000}
TINY_CORPUS = {"vocab_size": 2048, "character_count": 1_000_000}
ON_CPU = {"JAX_PLATFORMS": "cpu"}
HIGH_PRIORITY_CASES = 2
LOCK_TIMEOUT_SECONDS = 75
SHUTDOWN_SECONDS = 5


def parse_settings(assignments: list[str]) -> dict:
    settings = {}
    for assignment in assignments:
        name, separator, text = assignment.partition("=")
        if not separator:
            raise ValueError(f"A setting has the form NAME=VALUE, not {assignment!r}.")
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        settings[name.replace("-", "_")] = value
    return settings


def make_training_tasks(case: str, arguments: argparse.Namespace) -> list[Task]:
    recipe, _, assignments = case.partition(":")
    is_xl = recipe.endswith("-xl")
    overrides = {"batch_size": 64} if is_xl else {}
    overrides |= parse_settings(arguments.set + (assignments.split(",") if assignments else []))
    if arguments.tiny:
        recipe = recipe.rpartition("-")[0] + "-tiny"
    options = {"recipe": recipe, "overrides": overrides}
    ours = Task(case, "harness.training:measure_training", options)
    peer = Task(case + PEER_SUFFIX, "harness.peer_cases:measure_training", options, ON_CPU)
    return [ours] if is_xl or assignments else [ours, peer]


def make_application_tasks(case: str, arguments: argparse.Namespace) -> list[Task]:
    function, options, tiny_options = APPLICATIONS[case]
    options = tiny_options if arguments.tiny else options
    ours = Task(case, f"harness.applications:{function}", options)
    peer = Task(case + PEER_SUFFIX, f"harness.peer_cases:{function}", options, ON_CPU)
    if case == "fasttext":
        ours.options, peer.options = options | {"backend": "jax"}, options | {"backend": "numba"}
        peer.function = ours.function
    return [ours, peer]


def make_tasks(arguments: argparse.Namespace) -> list[Task]:
    corpus_options = {"data": arguments.data, **(TINY_CORPUS if arguments.tiny else CORPUS)}
    tasks = [Task("corpus", "harness.corpus:prepare_corpus", corpus_options, ON_CPU)]
    if "tests" in arguments.cases:
        test_options = {"process_count": arguments.jobs // 4}
        tasks.append(Task("tests", "harness.gpu_tests:run_tests", test_options, niceness=3))
    for index, case in enumerate(case for case in arguments.cases if case != "tests"):
        make = make_application_tasks if case in APPLICATIONS else make_training_tasks
        for task in make(case, arguments)[: 1 if arguments.no_peers else 2]:
            task.niceness = 0 if index < HIGH_PRIORITY_CASES else 8 if case in APPLICATIONS else 3
            tasks.append(task)
    return tasks


def configure_environment(directory: Path) -> None:
    """Set the variables that all workers inherit."""
    paths = [BENCHMARKS.parent, BENCHMARKS, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ.update(
        PYTHONPATH=os.pathsep.join(str(path) for path in paths if path),
        PYTHONUNBUFFERED="1",
        PYTHONFAULTHANDLER="1",
        CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        HF_HUB_OFFLINE="1",
    )
    os.environ.setdefault("PRETRAIN_CACHE", str(directory / "cache"))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(os.cpu_count(), 4)))
    if not Path(importlib.util.find_spec("jax").cached).exists():
        # The packages were installed without bytecode, which every worker would compile again.
        os.environ.setdefault("PYTHONPYCACHEPREFIX", str(directory / "bytecode"))
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        os.environ.pop(name, None)  # Plans are chosen for the default memory limit.


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--cases", nargs="+", default=["tests", *RECIPES, *APPLICATIONS], metavar="CASE")
    add("--out", type=Path, default="accelerator.json", help="Rewritten as each case ends.")
    add("--minutes", type=float, default=8, help="Cases that are unfinished by then are killed.")
    add("--data", help="A source of text. Default: the Python sources on this machine.")
    add("--no-peers", action="store_true")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="For all recipes.")
    add("--jobs", type=int, default=os.cpu_count() + 1, help="Workers that compile at one time.")
    add("--tiny", action="store_true", help="Use tiny models, to rehearse on a CPU.")
    return parser


def main() -> None:
    parser = make_parser()
    arguments = parser.parse_args()
    arguments.cases = list(dict.fromkeys(arguments.cases))
    if arguments.jobs < 1:
        parser.error(f"--jobs must be at least 1, not {arguments.jobs}.")
    if not arguments.out.parent.is_dir():
        parser.error(f"The directory of --out, {arguments.out.parent}, does not exist.")
    try:
        tasks = make_tasks(arguments)
    except ValueError as error:
        parser.error(str(error))
    results: dict[str, dict] = {}

    def save_results(new_results: dict[str, dict]) -> None:
        results.update(new_results)
        write_json(arguments.out, {"arguments": sys.argv[1:], "cases": results})

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        configure_environment(Path(name))
        scheduler = Scheduler(
            tasks,
            Path(name),
            job_count=arguments.jobs,
            lock_timeout=LOCK_TIMEOUT_SECONDS,
            save_results=save_results,
        )
        try:
            scheduler.run(60 * arguments.minutes - SHUTDOWN_SECONDS)
        finally:
            print(format_summary(results, arguments.cases), flush=True)
    sys.exit(any(result["status"] != "ok" for result in results.values()))


if __name__ == "__main__":
    main()
