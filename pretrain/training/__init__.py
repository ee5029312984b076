"""One state, one step, one loop, one checkpoint. Nothing here names a family or a task."""
