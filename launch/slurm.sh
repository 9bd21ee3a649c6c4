#!/bin/bash
#SBATCH --job-name=bestrq
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Trains on a Slurm allocation, and goes back in the queue five minutes before its time limit.
#
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 --time=24:00:00 \
#       launch/slurm.sh --workdir=/shared/runs/base --config.data.train=/shared/corpus
#
# With `--stage ARCHIVE` as the first arguments, each node unpacks that tar file on its own disk,
# and {stage} in the other arguments stands for the folder: --config.data.train={stage}/corpus
#
# PYTHON      the interpreter; by default `python`
# STAGE_DIR   where to unpack; by default $TMPDIR, or /tmp
set -euo pipefail

readonly STOPPED=75
: "${SLURM_JOB_ID:?submit this script with sbatch}"

fail() {
    echo "error: $1" >&2
    exit 1
}

on_each_node() {
    srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 "$@"
}

unstage() {
    [[ -z $stage ]] || on_each_node rm -rf -- "$stage" || true
    stage=''
}

step='' stage='' out_of_time=''
trap unstage EXIT
trap 'out_of_time=yes; [[ -z $step ]] || kill -USR1 "$step" || true' USR1
# On scancel and pre-emption Slurm signals the tasks itself. This shell only has to outlive them.
trap : TERM

if [[ ${1-} == --stage ]]; then
    archive=${2-}
    [[ -f $archive ]] || fail "--stage needs a tar file, and \"$archive\" is none."
    shift 2
    [[ $* == *"{stage}"* ]] || fail "--stage needs {stage}, as in --config.data.train={stage}."
    stage=${STAGE_DIR:-${TMPDIR:-/tmp}}/bestrq-$SLURM_JOB_ID
    set -- "${@//"{stage}"/"$stage"}"
    on_each_node mkdir -p -- "$stage"
    on_each_node tar --extract --force-local --file="$archive" --directory="$stage"
    [[ -z $out_of_time ]] || fail "staging took all of the job's time. Raise --time."
fi

# Since Slurm 22.05, srun no longer takes this from the job.
[[ -z ${SLURM_CPUS_PER_TASK-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# --kill-on-bad-exit would take the status of a stop for a failure, and kill the tasks that are
# still leaving. In the background, since bash runs no trap while it waits for the foreground.
srun --label --kill-on-bad-exit=0 --wait=20 "${PYTHON:-python}" -m bestrq_jax.main "$@" &
step=$!
# A trap interrupts `wait`.
while [[ -n $(jobs -pr) ]]; do wait "$step" || true; done
status=0
wait "$step" || status=$?

if [[ -n $out_of_time && $status == "$STOPPED" ]]; then
    # Requeueing ends the job, so the staged corpus has to go first.
    unstage
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
