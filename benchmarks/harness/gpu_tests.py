"""Runs the tests that are marked `gpu`."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from harness.worker import Worker

ROOT = Path(__file__).resolve().parents[2]


def run_tests(worker: Worker) -> None:
    # Collecting the other files would import packages that a GPU machine need not have.
    files = [file for file in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in file.read_text()]
    report_path = worker.directory / "junit.xml"
    options = ["-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
    options += ["-n", str(worker.options["process_count"]), f"--junitxml={report_path}"]
    command = [sys.executable, "-m", "pytest", *options, *map(str, sorted(files))]
    process = subprocess.run(command, cwd=ROOT)
    if report_path.exists():
        suite = ElementTree.parse(report_path).find("testsuite")
        worker.report(
            counts={
                name: int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")
            },
            failures={
                test.get("name"): (problem.text or "")[-2000:]
                for test in suite.iter("testcase")
                for problem in test
                if problem.tag in ("failure", "error")
            },
        )
    if process.returncode:
        raise RuntimeError(f"pytest exited with status {process.returncode}.")
