"""Formats the results of `accelerator.py` as plain text."""

from harness.worker import GIB

PEER_SUFFIX = ".peer"
PRINTED_KERNELS = 5
COLUMNS = ("Case", "Ours", "Peer", "Ratio", "MFU", "Input", "GiB", "Compile s", "Loss", "Status")


def format_value(value: float | None, specification: str) -> str:
    return "-" if value is None else format(value, specification)


def get_rates(result: dict) -> dict[str, float]:
    if "tokens_per_second" in result:
        return {"tokens/s": result["tokens_per_second"]}
    return result.get("rates", {})


def format_kernels(name: str, result: dict) -> list[str]:
    kernels = result["kernels"]
    totals = ", ".join(f"{key} {value:.1f}" for key, value in kernels["category_ms"].items())
    lines = [f"{name}: batch {result['batch_size']}, {result['plan']}"]
    lines.append(f"  {result['step_ms']:.1f} ms per step; traced: {totals}")
    slowest = list(kernels["groups"].items())[:PRINTED_KERNELS]
    return lines + [f"  {duration:8.2f} {kernel[:64]}" for kernel, duration in slowest]


def make_rows(name: str, ours: dict, peer: dict) -> list[list[str]]:
    our_rates, peer_rates = get_rates(ours), get_rates(peer)
    statuses = [ours["status"]] if ours["status"] != "ok" else []
    statuses += [f"peer {peer['status']}"] if peer and peer["status"] != "ok" else []
    statuses += ["a peer variant failed"] if peer.get("variant_errors") else []
    losses, peak_bytes = ours.get("losses"), ours.get("peak_bytes") or ours.get("compiled_bytes")
    rows = []
    for label in our_rates | peer_rates or [""]:
        our_rate, peer_rate = our_rates.get(label), peer_rates.get(label)
        rows.append(
            [
                name if label in ("", "tokens/s") else f"{name} ({label})",
                format_value(our_rate, ",.0f"),
                format_value(peer_rate, ",.0f"),
                format_value(our_rate and peer_rate and our_rate / peer_rate, ".2f"),
                format_value(ours.get("mfu"), ".1%"),
                format_value(ours.get("input_wait"), ".1%"),
                format_value(peak_bytes and peak_bytes / GIB, ".1f"),
                "/".join(format_value(side.get("compile_seconds"), ".0f") for side in (ours, peer)),
                " > ".join(format_value(losses[n], ".3g") for n in (0, -1)) if losses else "-",
                ", ".join(statuses) or "ok",
            ]
        )
    return rows


def format_summary(results: dict[str, dict], case_names: list[str]) -> str:
    """Errors, then each training case's slowest kernels, then one table."""
    lines = []
    for name, result in results.items():
        if result["status"] == "failed":
            last_line = result["log_tail"].strip().rpartition("\n")[2]
            lines.append(f"{name} failed: {last_line[:200]}")
    for name in case_names:
        if "kernels" in results[name]:
            lines += format_kernels(name, results[name])
    if tests := results.get("tests"):
        counts = "".join(f", {count} {key}" for key, count in tests.get("counts", {}).items())
        lines.append(f"GPU tests: {tests['status']}{counts}")
    kinds = {result["hardware"]["kind"] for result in results.values() if "hardware" in result}
    lines += [f"Device: {kind}" for kind in kinds]
    lines.append("Rates are tokens/s unless labelled. Compile times are ours/peer, under load.")
    rows = [list(COLUMNS)]
    for name in case_names:
        if name != "tests":
            rows += make_rows(name, results[name], results.get(name + PEER_SUFFIX, {}))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(lines)
