#!/bin/bash
# Trains under Open MPI. What comes before `--` is for mpirun, and the rest for training.
#
#   launch/mpi.sh -n 8 -- --config.data.train=/data/corpus
#   launch/mpi.sh -n 32 --host a:8,b:8,c:8,d:8 -- --coordinator=a:29500 --config.data.train=...
#
# PYTHON   the interpreter, at the same path on every host; by default `python`
set -euo pipefail

options=()
while [[ $# -gt 0 && $1 != -- ]]; do
    options+=("$1")
    shift
done
if [[ $# == 0 ]]; then
    echo "usage: $0 MPIRUN_OPTIONS -- TRAINING_ARGUMENTS" >&2
    exit 2
fi
shift
if ! python=$(command -v "${PYTHON:-python}"); then
    echo "error: there is no ${PYTHON:-python}. Activate the environment, or set PYTHON." >&2
    exit 1
fi

# On SIGTERM or Ctrl-C mpirun kills its processes within seconds, but SIGUSR1 it passes on. So it
# runs out of the terminal's reach, and is sent that instead. By default it would also bind each
# process to one core, which is too few to decode audio.
setsid mpirun --bind-to none --tag-output "${options[@]}" "$python" -m bestrq_jax.main "$@" &
mpirun=$!
trap 'kill -USR1 "$mpirun" || true' TERM USR1
trap 'kill -USR1 "$mpirun" || true; trap "kill -TERM $mpirun || true" INT' INT
trap 'kill -TERM "$mpirun" || true' HUP

# A trap interrupts `wait`.
while [[ -n $(jobs -pr) ]]; do wait "$mpirun" || true; done
wait "$mpirun"
