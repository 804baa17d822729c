#!/usr/bin/env bash
# Runs t5peek on every worker of a Cloud TPU VM. See docs/devices.md.
set -euo pipefail

usage() {
  cat <<'END'
usage: TPU_NAME=... ZONE=... tools/tpu_vm.sh ACTION

  create           create the TPU; needs ACCELERATOR_TYPE and RUNTIME_VERSION, and takes SPOT=1
  setup [FILE]...  install this checkout's last commit on every worker, and copy FILEs there
  run COMMAND ...  run `python -m t5peek.COMMAND ...` on every worker
  batch FILE       `run` each line of FILE in turn; finished runs are skipped, unfinished ones resume
  stop             end the command that `run` left on the workers
  delete           delete the TPU

gcloud's own settings choose the project. `run` and `batch` pass HF_TOKEN, a gs:// TFDS_DATA_DIR and the
variables named in WORKER_ENV (such as "XLA_FLAGS LIBTPU_INIT_ARGS") to the workers.
END
}

fail() {
  echo "error: $1" >&2
  exit 2
}

require_variables() {
  for name in "$@"; do
    [[ -n ${!name:-} ]] || fail "Set $name. See --help."
  done
}

run_gcloud() {
  gcloud compute tpus tpu-vm "$@" --zone="$ZONE"
}

run_on_workers() {
  run_gcloud ssh "$TPU_NAME" --worker=all --command="mkdir -p t5peek && cd t5peek && $1" </dev/null
}

# With several workers, gcloud's scp requires its key in an ssh-agent. The first connection creates that key.
copy_to_workers() {
  run_on_workers true
  local status=0
  ssh-add -l &>/dev/null || status=$?
  if ((status == 2)); then # no agent is reachable
    eval "$(ssh-agent -s)" >/dev/null
    own_agent_pid=$SSH_AGENT_PID
  fi
  ssh-add -q ~/.ssh/google_compute_engine
  run_gcloud scp "$@" "$TPU_NAME:t5peek/" --worker=all
}

clean_up() {
  rm -r "$scratch_directory"
  [[ -z $own_agent_pid ]] || kill "$own_agent_pid"
}

# In a file, because a command line would show HF_TOKEN in logs and process lists.
send_environment() {
  local name names
  read -ra names <<<"HF_TOKEN ${WORKER_ENV:-}"
  [[ ${TFDS_DATA_DIR:-} != gs://* ]] || names+=(TFDS_DATA_DIR)
  install -m 600 /dev/null "$scratch_directory/.environment"
  for name in "${names[@]}"; do
    [[ $name =~ ^[A-Za-z_][A-Za-z0-9_]*$ ]] || fail "WORKER_ENV takes names of variables, separated by spaces, not '$name'."
    [[ -z ${!name:-} ]] || printf 'export %s=%q\n' "$name" "${!name}" >>"$scratch_directory/.environment"
  done
  if [[ -s $scratch_directory/.environment ]]; then
    copy_to_workers "$scratch_directory/.environment"
    load_environment="chmod 600 .environment && . ./.environment && "
  fi
}

create() {
  require_variables ACCELERATOR_TYPE RUNTIME_VERSION
  [[ $ACCELERATOR_TYPE != [Tt][Pp][Uu]7* ]] ||
    fail "ACCELERATOR_TYPE=$ACCELERATOR_TYPE is available only through Compute Engine or GKE. See docs/devices.md."
  local flags=(--accelerator-type="$ACCELERATOR_TYPE" --version="$RUNTIME_VERSION")
  [[ ${SPOT:-0} == 0 ]] || flags+=(--spot)
  run_gcloud create "$TPU_NAME" "${flags[@]}"
}

setup() {
  git -C "$(dirname "$0")/.." archive --prefix=source/ --output="$scratch_directory/source.tar.gz" HEAD
  copy_to_workers "$scratch_directory/source.tar.gz" "$@"
  # The images' own Python may be too old, so uv fetches 3.12, for which no dependency needs a compiler.
  run_on_workers "python3 -m pip install --quiet --upgrade --target=.uv uv &&
    .uv/bin/uv venv --allow-existing --python=3.12 .venv &&
    .uv/bin/uv pip install --python=.venv --reinstall-package=t5peek --torch-backend=cpu \
      't5peek[torch] @ ./source.tar.gz' 'jax[tpu]'"
}

check_output_directory() {
  [[ " $* " == *" --gin.OUTPUT_DIR=gs://"* ]] ||
    fail "Add --gin.OUTPUT_DIR=gs://BUCKET/DIRECTORY to '$*': a worker's own disk is lost when the TPU is."
}

run_command() {
  # The lock marks the command for `stop`, and stops a second command from starting.
  local python="exec flock --verbose --nonblock --no-fork .running .venv/bin/python"
  run_on_workers "$load_environment$python -m $(printf '%q ' "t5peek.$1" "${@:2}")"
}

run() {
  check_output_directory "$@"
  send_environment
  run_command "$@"
}

for_each_line() {
  local line words word
  while read -r line || [[ -n $line ]]; do
    line=${line%$'\r'}
    [[ -n $line && $line != \#* ]] || continue
    # xargs splits at spaces and honours quotes, and unlike a shell it runs nothing that the line holds.
    xargs true <<<"$line" 2>/dev/null || fail "$2: close the quote in: $line"
    words=()
    while IFS= read -r -d '' word; do words+=("$word"); done < <(xargs printf '%s\0' <<<"$line")
    "$1" "${words[@]}"
  done <"$2"
}

batch() {
  [[ -f ${1:-} ]] || fail "Give batch a file with one command a line."
  for_each_line check_output_directory "$1"
  send_environment
  for_each_line run_command "$1"
}

stop() {
  run_on_workers "fuser --silent --kill -TERM .running || true"
}

delete() {
  run_gcloud delete "$TPU_NAME" --quiet
}

case ${1:-} in
  create | setup | run | batch | stop | delete)
    require_variables TPU_NAME ZONE
    scratch_directory=$(mktemp -d)
    own_agent_pid=
    load_environment=
    trap clean_up EXIT
    "$@"
    ;;
  -h | --help) usage ;;
  *)
    usage >&2
    exit 2
    ;;
esac
