"""Which checkpoints a run has. Finding that out needs no JAX."""

from pretrain.files import Location, is_remote

CHECKPOINTS_FOLDER = "checkpoints"
MANIFEST = "manifest/metadata"  # Where Orbax puts a JSON item named `manifest`.
_COMMITTED = "commit_success.txt"  # A bucket cannot rename a folder, so Orbax writes this last.


def saved_steps(folder: Location) -> list[int]:
    """Those that have a finished checkpoint in a run's folder of them. It changes nothing there."""
    found = [path for path in folder.glob("*") if path.name.isdecimal()]
    return sorted(int(p.name) for p in found if not is_remote(p) or (p / _COMMITTED).exists())
