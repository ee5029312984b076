#!/bin/bash
# Runs a pretrain command on GPU nodes, one task to a GPU, and requeues it until it is done.
# With pretrain's environment active, and any of the lines below overridden by a flag:
#     sbatch --nodes=4 launch/slurm.sbatch train gpt-base --data corpus --out runs/base
#SBATCH --job-name=pretrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The tasks, and not this script, get SIGTERM five minutes before the time is up, and save.
#SBATCH --signal=TERM@300
set -uo pipefail

state=$PWD/.pretrain-$SLURM_JOB_ID
leave() {
    rm -rf "$state"
    exit "$1"
}

# This script is signalled only by scancel, a preemption or the end of its time. It stays until the
# tasks have saved, and then leaves it to Slurm whether the job runs again.
signalled=false
trap 'signalled=true' TERM

mkdir -p "$state"
rm -f "$state/final"
# srun reports the highest status, and the 75 of the peers would hide the 1 of the cause.
# shellcheck disable=SC2016
task='trap : TERM INT
state=$1
shift
python -m pretrain "$@"
status=$?
if ((status && status != 75 && (status <= 128 || status == 130))); then
    echo "$status" >"$state/final"
fi
exit "$status"'
srun --kill-on-bad-exit=0 --wait=300 bash -c "$task" task "$state" "$@"
status=$?
[[ -s $state/final ]] && leave "$(<"$state/final")"
((status == 0)) && leave 0
$signalled && leave "$status"

step=$(python - "$@" <<'PYTHON'
import argparse

from pretrain.files import full_path
from pretrain.training.saves import saved_steps

parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
parser.add_argument("--out")
out = parser.parse_known_args()[0].out
print(max(saved_steps(full_path(out) / "checkpoints"), default=0) if out else 0)
PYTHON
)
best=0 fruitless=0
[[ -s $state/progress ]] && read -r best fruitless <"$state/progress"
if ((${step:-0} > best)); then
    best=$step fruitless=0
elif ((++fruitless > ${PRETRAIN_MAX_RESTARTS:-4})); then
    echo "Error: $fruitless runs in a row saved no new checkpoint. Giving up." >&2
    leave 1
fi
echo "$best $fruitless" >"$state/progress"
$signalled && leave "$status"
echo "Stopped with status $status. Requeueing, to go on from step $best." >&2
scontrol requeue "$SLURM_JOB_ID"
