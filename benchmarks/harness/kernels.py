"""Sums the kernels of a JAX profiler trace by name and by category."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import jax

KERNEL_COUNT = 40
# The first match decides: cuDNN's attention kernels also have matmul terms in their names.
CATEGORIES = {
    "attention": re.compile("sdpa|fmha|flash|attention|cudnn", re.I),
    "matmul": re.compile(r"gemm|nvjet|xmma|cutlass|cublas|splitk|matmul|(\b|_)dot", re.I),
}
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = (.*?) [a-z][\w-]*\((.*)$", re.M)


def classify_kernel(name: str) -> str:
    return next((key for key, pattern in CATEGORIES.items() if pattern.search(name)), "other")


def describe_instructions(hlo_text: str) -> dict[str, str]:
    """Map each HLO instruction's name, spelled as a kernel's, to its shape and JAX scope."""
    descriptions = {}
    for name, shape, attributes in _INSTRUCTION.findall(hlo_text):
        scope = re.search(r'op_name="([^"]*)"', attributes)
        shape = re.sub(r"\{[^}]*\}", "", shape)
        descriptions[re.sub(r"[.-]", "_", name)] = (
            f"{shape[:80]} {scope[1][-100:] if scope else ''}"
        )
    return descriptions


def read_events(directory: Path) -> Iterator[tuple[str, str, float]]:
    """Yield each kernel's name, HLO instruction and nanoseconds. On a CPU, each thunk's."""
    profile = jax.profiler.ProfileData.from_file(str(next(directory.rglob("*.xplane.pb"))))
    planes = list(profile.planes)
    device_planes = [plane for plane in planes if plane.name.startswith("/device:GPU")]
    for plane in device_planes or planes:
        lines = list(plane.lines)
        # A GPU's other lines repeat the time of its streams, grouped by module or by scope.
        for line in [line for line in lines if line.name.startswith("Stream")] or lines:
            for event in line.events:
                instruction = str(dict(event.stats).get("hlo_op", ""))
                if device_planes or (instruction and not instruction.startswith(("while", "call"))):
                    yield event.name, instruction, event.duration_ns


def summarize_trace(directory: Path, hlo_text: str) -> dict:
    """Milliseconds. Kernels that differ only in a numeric suffix also form `groups`."""
    descriptions = describe_instructions(hlo_text)
    milliseconds, calls, sources = Counter(), Counter(), {}
    for name, instruction, nanoseconds in read_events(directory):
        milliseconds[name] += nanoseconds / 1e6
        calls[name] += 1
        sources.setdefault(name, instruction)
    categories, groups = Counter(dict.fromkeys([*CATEGORIES, "other"], 0.0)), Counter()
    for name, duration in milliseconds.items():
        categories[classify_kernel(name)] += duration
        groups[re.sub(r"([._]+\d+)+$", "", name)[:120]] += duration

    def describe_kernel(name: str) -> dict:
        keys = (re.sub(r"[.-]", "_", key) for key in (name, sources[name]))
        return {
            "name": name[:120],
            "category": classify_kernel(name),
            "ms": milliseconds[name],
            "calls": calls[name],
            "source": next((descriptions[key] for key in keys if key in descriptions), ""),
        }

    names = [name for name, _ in milliseconds.most_common()]
    other_names = [name for name in names if classify_kernel(name) == "other"]
    return {
        "category_ms": dict(categories),
        "groups": dict(groups.most_common(KERNEL_COUNT)),
        "slowest": list(map(describe_kernel, names[:KERNEL_COUNT])),
        "slowest_other": list(map(describe_kernel, other_names[:KERNEL_COUNT])),
    }
