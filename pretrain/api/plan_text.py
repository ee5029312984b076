"""The text that `pretrain plan` prints."""

from typing import Any

from pretrain.training.plan import SAFE_SHARE


def describe(plan: dict[str, Any]) -> str:
    """What `plan` returns, for people."""
    hardware, compute = plan["hardware"], plan["compute"]
    slices = f" in {plan['slices']} slices or hosts" if plan["slices"] > 1 else ""
    lines = {
        "hardware": f"{hardware['chips']:,} x {hardware['kind']}{slices}",
        "parameters": f"{plan['parameters']:,}",
        "FLOPs": f"{plan['flops_per_token']:.3g} a token",
        "mesh": " x ".join(f"{axis} {size}" for axis, size in plan["mesh"].items()),
        "batch": f"{plan['batch_size']:,} x {plan['seq_len']:,} tokens;"
        f" on each chip, {plan['micro_batches']} x micro-batch {plan['micro_batch']}",
        "compute": f"{compute['precision']}, {compute['attention'] or 'no'} attention,"
        f" remat {compute['remat']}",
        "step": _describe_step(plan),
        **_describe_memory(plan),
        "speed": f"{plan['tokens_per_second']:,.0f} tokens a second, at {plan['mfu']:.0%} MFU",
        "time": "give the size of the corpus as --tokens",
    }
    if plan["steps"]:
        lines["FLOPs"] += f", {plan['flops']:.3g} in all"
        duration = _format_duration(plan["seconds"])
        lines["time"] = f"{duration} for {plan['steps']:,} steps, {plan['tokens']:,} tokens"
    return "\n".join(f"{name:14} {text}" for name, text in lines.items())


def _describe_step(plan: dict[str, Any]) -> str:
    attention = plan["lowered_attention"] or "no"
    target = f"for {plan['compute']['platform'].upper()} with {attention} attention"
    if not plan["compiled_memory"]:
        return f"lowered {target}, not compiled"
    omission = ", whose kernel and workspace are left out" if "cudnn" in attention else ""
    return f"compiled {target}{omission}"


def _describe_memory(plan: dict[str, Any]) -> dict[str, str]:
    estimate, compiled = plan["memory"], plan["compiled_memory"]
    total, available = (compiled or estimate)["total"], estimate["available"]
    if not plan["fits"]:
        outcome = "may not fit" if total <= available else "does not fit"
        verdict = f"{outcome}. Use more chips, or a smaller model, batch or --seq-len"
    else:
        verdict = "fits" if total <= SAFE_SHARE * available else "fits, with little to spare"
    source = " by the compiler" if compiled else ""
    lines = {
        "memory a chip": f"{total / 2**30:.1f} of {available / 2**30:.1f} GiB{source}: {verdict}"
    }
    if compiled:
        # The teacher is an estimate in both totals, and is listed with the estimate's parts.
        lines |= _format_sizes(compiled | {"teacher": 0})
        lines["estimate"] = f"{estimate['total'] / 2**30:.1f} GiB"
    return lines | _format_sizes(estimate)


def _format_sizes(sizes: dict[str, int]) -> dict[str, str]:
    return {
        f"  {name}": f"{size / 2**30:6.2f}"
        for name, size in sizes.items()
        if size and name not in ("total", "available")
    }


def _format_duration(seconds: float) -> str:
    units = {"days": 86400, "hours": 3600, "minutes": 60}
    unit = next((unit for unit, size in units.items() if seconds >= 2 * size), "seconds")
    return f"{seconds / units.get(unit, 1):,.1f} {unit}"
