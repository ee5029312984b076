"""Prints a line of JSON for each run that is named."""

import json
import sys

from pretrain.files import full_path
from pretrain.sampler.take import take_samples

for run in sys.argv[1:]:
    print(json.dumps(take_samples(full_path(run))), flush=True)
