"""Finds what would go wrong on a slice, before one is requested."""

from __future__ import annotations

import os
import re

from launch.tpu import gcloud
from launch.tpu.cloud import CloudError, Folder, Session, split
from launch.tpu.job import Job, Refused
from launch.tpu.record import Record

COMMANDS = ("train", "finetune", "evaluate")
TEXTS = ("--data", "--valid", "--train", "--replay", "--watch")
# Like those, they take all the words up to the next flag. But the words are not files.
NAMES = ("--labels", "--header", "--choice-columns", "--prefix", "--repeats")
MODELS = ("", "--init", "--model", "--tokenizer", "--teacher")
WORD_LISTS = ("--add-words", "--masking.dictionary")
RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}


def accelerator_and_runtime(given: str) -> tuple[str, str]:
    kind, _, size = given.replace("v5e-", "v5litepod-").partition("-")
    if kind not in RUNTIMES or not size.isdecimal():
        raise Refused(
            f"{given} is not a v4, v5e, v5p or v6e slice, such as v5e-16. Newer TPUs have no"
            " queued resources: use launch/jobset.yaml on GKE."
        )
    return f"{kind}-{size}", RUNTIMES[kind]


def values(words: list[str], *flags: str) -> list[str]:
    """What the command gives for these flags. "" stands for the words that follow no flag."""
    found, flag = [], ""
    for word in words[1:]:
        equals = ""
        if word.startswith("--"):
            flag, equals, word = word.partition("=")
            if not equals:
                continue
        if flag in flags:
            found.append(word)
        if equals or flag not in TEXTS + NAMES:
            flag = ""
    return found


def texts(words: list[str]) -> list[str]:
    """The sources of text or examples. Aligned files `A,B` are two."""
    sources = values(words, *TEXTS)
    return sources if words[0] == "train" else [part for s in sources for part in _aligned(s)]


def _aligned(source: str) -> tuple[str, ...]:
    """A comma can also be part of a name."""
    if not os.path.lexists(source):
        for comma in re.finditer(",", source):
            pair = source[: comma.start()], source[comma.end() :]
            if all(part.startswith("gs://") or os.path.lexists(part) for part in pair):
                return pair
    return (source,)


def run_folder(words: list[str]) -> str | None:
    if not words or words[0] not in COMMANDS:
        raise Refused(f"After --, give a command of pretrain: one of {', '.join(COMMANDS)}.")
    if words[0] == "evaluate":
        return None
    out = ["", *values(words, "--out")][-1]
    if not out.startswith("gs://") or not split(out)[1]:
        raise Refused("--out must be a folder on gs://. A worker's disk is deleted with its slice.")
    return out


def local_files(words: list[str]) -> list[str]:
    """The paths on this machine that the command names."""
    files = texts(words) + values(words, *WORD_LISTS)
    files = [file for file in files if not file.startswith(("gs://", "tfds:"))]
    # The others may also be the names of recipes, tasks or Hugging Face models.
    models = [name for name in values(words, *MODELS) if not name.startswith("gs://")]
    return files + [name for name in models if re.match(r"\.*/", name) or os.path.lexists(name)]


def default_project() -> str:
    project = gcloud.run("config", "get-value", "project")
    if not project:
        raise Refused("Give --project, or set one with: gcloud config set project PROJECT")
    return project


def default_service_account(project: str) -> str:
    number = gcloud.read("projects", "describe", project)["projectNumber"]
    return f"{number}-compute@developer.gserviceaccount.com"


def check_accelerator(job: Job) -> None:
    """This also fails for a wrong zone, or a project in which the TPU API is off."""
    where = [f"--project={job.project}", f"--zone={job.zone}"]
    try:
        gcloud.run(*gcloud.ACCELERATORS, "describe", job.accelerator, *where)
    except CloudError as error:
        raise Refused(f"{job.accelerator} is not on offer in {job.zone}: {error}") from None


def check_service_account(job: Job) -> None:
    """Machines that may not delete themselves would bill until somebody noticed."""
    missing = {"tpu.nodes.delete": "roles/tpu.admin"}
    if job.vm_zone:
        missing["tpu.nodes.create"] = "roles/tpu.admin"
        missing["compute.instances.delete"] = "roles/compute.instanceAdmin.v1"
    member = f"serviceAccount:{job.service_account}"
    bindings = gcloud.read("projects", "get-iam-policy", job.project).get("bindings", [])
    roles = {b["role"] for b in bindings if member in b["members"] and "condition" not in b}
    if roles & {"roles/owner", "roles/editor"}:
        return
    missing = {permission: role for permission, role in missing.items() if role not in roles}
    for role in sorted(roles):
        if missing and not role.startswith("roles/storage."):
            for permission in gcloud.role_permissions(role):
                missing.pop(permission, None)
    if missing:
        grant = f"gcloud projects add-iam-policy-binding {job.project} --member={member} --role="
        raise Refused(
            f"{job.service_account} lacks {', '.join(missing)}, so the job could not delete its"
            " own machines. To grant that:\n"
            + "\n".join(f"  {grant}{role}" for role in sorted(set(missing.values())))
        )


def _check_region(folder: Folder, job: Job) -> None:
    bucket, region = folder.describe_bucket(), job.zone.rpartition("-")[0]
    places = [bucket["location"], *bucket.get("customPlacementConfig", {}).get("dataLocations", [])]
    if region.upper() not in places:
        raise Refused(
            f"{folder.url} is in {bucket['location']} and the slice in {region}, so every byte"
            f" would be billed as a transfer. Use a bucket in {region}, or give --any-region."
        )


def check_storage(session: Session, job: Job, any_region: bool) -> None:
    for url in sorted({f"gs://{job.bucket}", f"gs://{split(job.out or job.bucket)[0]}"}):
        bucket, probe = Folder(session, url), f"pretrain-launch/{job.name}/probe-{job.id}"
        try:
            if not any_region:
                _check_region(bucket, job)
            bucket.write(probe, b"probe")
            bucket.remove(probe)
        except CloudError as error:
            problems = {403: "you may not describe it or write to it", 404: "it does not exist"}
            raise Refused(f"{url} cannot be used: {problems.get(error.status, error)}.") from None
    sources = texts(job.words)
    for url in sources + values(job.words, *MODELS, *WORD_LISTS):
        if url.startswith("gs://"):
            _check_input(session, job, url, any_region or url not in sources)
    # Read once now, so that a refusal comes here and not to the supervisor.
    Record(session, job).saved_step()


def _check_input(session: Session, job: Job, url: str, any_region: bool) -> None:
    name, path = split(url)
    bucket = Folder(session, f"gs://{name}")
    # Up to the first wildcard of a glob.
    start = re.split(r"[*?\[]", path)[0]
    try:
        if not bucket.names(start, shallow=True):
            raise Refused(f"There is nothing at {url}.")
        if not any_region:
            _check_region(bucket, job)
    except CloudError as error:
        if error.status == 404:
            raise Refused(f"There is no bucket gs://{name}.") from None
        if error.status != 403:  # A public bucket, or one that only the workers may read.
            raise
