"""The TPU VM script, against a fake gcloud whose one worker is a local directory."""

import json
import os
import subprocess
import sys
import tarfile

import pytest

FAKE_GCLOUD = """
import json, os, shutil, subprocess, sys
arguments, home = sys.argv[1:], os.environ["WORKER"]
print(json.dumps(arguments), file=open(f"{home}/gcloud.log", "a"))
if arguments[3] == "scp":
    if not os.path.exists(os.environ.get("SSH_AUTH_SOCK", "") + ".key"):
        sys.exit("the key is not in an ssh-agent")
    *files, destination = [argument for argument in arguments[4:] if not argument.startswith("--")]
    for file in files:
        shutil.copy(file, f"{home}/{destination.split(':')[1]}")
variables = {"WORKER": home, "PATH": os.environ["PATH"]}
for command in [argument.removeprefix("--command=") for argument in arguments if argument.startswith("--command=")]:
    sys.exit(subprocess.run(["bash", "-c", command], cwd=home, env=variables).returncode)
"""
FAKE_SSH_AGENT = """
import os, subprocess
agent = subprocess.Popen(["sleep", "60"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(f"export SSH_AUTH_SOCK={os.environ['WORKER']}/agent SSH_AGENT_PID={agent.pid}")
"""
FAKE_SSH_ADD = """
import os, sys
if not os.environ.get("SSH_AUTH_SOCK"):
    sys.exit(2)
if sys.argv[-1].endswith("/.ssh/google_compute_engine"):
    open(os.environ["SSH_AUTH_SOCK"] + ".key", "w")
"""
RECORDER = """
import json, os, sys
print(json.dumps(sys.argv[1:]), file=open(os.environ["WORKER"] + "/worker.log", "a"))
json.dump(dict(os.environ), open(os.environ["WORKER"] + "/environment.json", "w"))
sys.exit(2 if "--fail" in sys.argv else 0)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fake worker needs Linux's flock")


@pytest.fixture
def tpu_vm(tmp_path, pytestconfig):
    recorders = dict.fromkeys(["bin/python3", "t5peek/.uv/bin/uv", "t5peek/.venv/bin/python"], RECORDER)
    fakes = {"bin/gcloud": FAKE_GCLOUD, "bin/ssh-agent": FAKE_SSH_AGENT, "bin/ssh-add": FAKE_SSH_ADD}
    for name, source in (recorders | fakes).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!{sys.executable} -S{source}")
        (tmp_path / name).chmod(0o755)
    base = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "WORKER": str(tmp_path), "TPU_NAME": "t", "ZONE": "z"}
    base |= dict.fromkeys(["SSH_AUTH_SOCK", "HF_TOKEN", "TFDS_DATA_DIR"], "")

    def run_script(*arguments, **variables):
        command = [pytestconfig.rootpath / "tools/tpu_vm.sh", *arguments]
        return subprocess.run(command, env=os.environ | base | variables, cwd=tmp_path, capture_output=True, text=True)

    return run_script


def read_calls(log):
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def test_create_and_delete(tpu_vm, tmp_path):
    assert "Set ACCELERATOR_TYPE" in tpu_vm("create", ACCELERATOR_TYPE="").stderr
    assert tpu_vm("create", ACCELERATOR_TYPE="v5litepod-16", RUNTIME_VERSION="v", SPOT="1").returncode == 0
    assert tpu_vm("delete").returncode == 0
    assert [" ".join(call) for call in read_calls(tmp_path / "gcloud.log")] == [
        "compute tpus tpu-vm create t --accelerator-type=v5litepod-16 --version=v --spot --zone=z",
        "compute tpus tpu-vm delete t --quiet --zone=z",
    ]


def test_setup_installs_the_checkout_and_copies_files(tpu_vm, tmp_path, pytestconfig):
    if not (pytestconfig.rootpath / ".git").exists():
        pytest.skip("needs a git checkout")
    (tmp_path / "my questions.csv").write_text("question")
    assert tpu_vm("setup", "my questions.csv").returncode == 0
    assert (tmp_path / "t5peek/my questions.csv").read_text() == "question"
    with tarfile.open(tmp_path / "t5peek/source.tar.gz") as archive:
        assert "source/pyproject.toml" in archive.getnames()
    assert read_calls(tmp_path / "worker.log")[-1][-2:] == ["t5peek[torch] @ ./source.tar.gz", "jax[tpu]"]


def test_arguments_reach_every_worker_as_typed(tpu_vm, tmp_path):
    arguments = ["--gin.OUTPUT_DIR=gs://b/r", '--gin.PROMPT=it\'s $HOME `x`; "{question}"\n*']
    assert tpu_vm("run", "prune", *arguments).returncode == 0
    assert read_calls(tmp_path / "worker.log") == [["-m", "t5peek.prune", *arguments]]
    assert "--worker=all" in read_calls(tmp_path / "gcloud.log")[0]


def test_batch_runs_in_order_and_stops_at_a_failure(tpu_vm, tmp_path):
    output_flag = "--gin.OUTPUT_DIR=gs://b/r"
    lines = [
        "# note",
        f"answer {output_flag} '--gin.PROMPT=$Q: {{question}}'",
        "",
        f"prune {output_flag} --fail",
        f"answer {output_flag}",
    ]
    (tmp_path / "batch").write_text("\r\n".join(lines))
    assert tpu_vm("batch", "batch").returncode == 2
    assert read_calls(tmp_path / "worker.log") == [
        ["-m", "t5peek.answer", output_flag, "--gin.PROMPT=$Q: {question}"],
        ["-m", "t5peek.prune", output_flag, "--fail"],
    ]


@pytest.mark.parametrize(("line", "message"), [("prune", "OUTPUT_DIR=gs://"), ("prune 'a", "close the quote")])
def test_invalid_line_is_rejected_before_any_line_runs(tpu_vm, tmp_path, line, message):
    (tmp_path / "batch").write_text(f"answer --gin.OUTPUT_DIR=gs://b/r\n{line}")
    process = tpu_vm("batch", "batch")
    assert (process.returncode, read_calls(tmp_path / "gcloud.log")) == (2, [])
    assert message in process.stderr


def test_variables_reach_workers_without_appearing_in_commands(tpu_vm, tmp_path):
    expected = {"HF_TOKEN": "secret $x 'y'", "TFDS_DATA_DIR": "gs://b/tfds", "XLA_FLAGS": "--a --b"}
    process = tpu_vm("run", "answer", "--gin.OUTPUT_DIR=gs://b/r", WORKER_ENV="XLA_FLAGS", UNLISTED="1", **expected)
    assert process.returncode == 0, process.stderr
    actual = json.loads((tmp_path / "environment.json").read_text())
    assert expected.items() <= actual.items() and "UNLISTED" not in actual
    assert "secret" not in (tmp_path / "gcloud.log").read_text()
    assert (tmp_path / "t5peek/.environment").stat().st_mode & 0o077 == 0


def test_create_rejects_a_generation_that_the_tpu_api_lacks(tpu_vm, tmp_path):
    process = tpu_vm("create", ACCELERATOR_TYPE="tpu7x-8", RUNTIME_VERSION="v")
    assert (process.returncode, read_calls(tmp_path / "gcloud.log")) == (2, []) and "GKE" in process.stderr
