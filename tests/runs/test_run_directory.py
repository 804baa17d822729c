import errno

import pytest

from t5peek.common.errors import UserError
from t5peek.runs.run_directory import RunDirectory
from tests.commands import read_files

IDENTITY = {"command": "prune", "METHODS": ("attn",), "questions_digest": "abc", "extra_gin_statements": []}


def begin_run(path, identity=IDENTITY):
    directory = RunDirectory(str(path))
    with directory.lock():
        directory.begin_run(identity)
    return directory


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"METHODS": ("norm",)}, r"METHODS was \['attn'\], is \['norm'\]"),
        ({"questions_digest": "xyz"}, "the questions changed"),
        ({"command": "answer", "METHODS": None}, "command was 'prune', is 'answer'. Go back"),
    ],
)
def test_directory_of_another_run_is_rejected_unchanged(tmp_path, change, message):
    begin_run(tmp_path)
    expected = read_files(tmp_path)
    with pytest.raises(UserError, match=message):
        begin_run(tmp_path, IDENTITY | change)
    assert read_files(tmp_path) == expected
    begin_run(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("thesis.tex", "", "such as thesis.tex"),
        ("run.json", '{"comm', "damaged"),
        ("run.json", '{"command": "train", "format_version": 1}', "another tool's"),
        ("run.json", '{"format": "t5peek-run", "format_version": 99, "command": "prune"}', "Upgrade t5peek"),
    ],
)
def test_directory_with_unrelated_files_is_rejected_unchanged(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message) as error:
        begin_run(tmp_path)
    assert "delete" not in str(error.value).lower()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, content)]


def test_damaged_identity_is_restored_from_its_backup(tmp_path):
    begin_run(tmp_path).write_file("steps/a.npz", b"")
    expected = read_files(tmp_path)
    (tmp_path / "run.json").write_text("{")
    with pytest.raises(UserError, match="another run"):
        begin_run(tmp_path, IDENTITY | {"METHODS": ()})
    begin_run(tmp_path)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("name", ["metrics.csv", "config.gin", "run.json"])
def test_backup_identity_is_ignored_beside_a_users_files(tmp_path, name):
    begin_run(tmp_path)
    (tmp_path / "run.json").unlink()  # all that `rm *` sees
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match=f"such as {name}"):
        begin_run(tmp_path)
    (tmp_path / name).unlink()
    assert begin_run(tmp_path, IDENTITY | {"METHODS": ()}).read_identity().entries["METHODS"] == []


def test_replaceable_run_is_resumed_by_its_command_and_replaced_by_another(tmp_path):
    directory = begin_run(tmp_path)
    directory.write_file("steps/a.npz", b"")
    assert directory.mark_replaceable()
    assert begin_run(tmp_path).read_file("steps/a.npz") == b""
    with pytest.raises(UserError, match="another run"):
        begin_run(tmp_path, IDENTITY | {"METHODS": ()})
    directory.mark_replaceable()
    assert begin_run(tmp_path, IDENTITY | {"METHODS": ()}).read_file("steps/a.npz") is None


def test_failed_run_with_checkpoints_is_never_replaced(tmp_path):
    directory = begin_run(tmp_path)
    directory.write_file("checkpoints/step_1/t5peek.json", b"")
    assert not directory.mark_replaceable()
    with pytest.raises(UserError, match="another run"):
        begin_run(tmp_path, IDENTITY | {"METHODS": ()})


def test_setting_that_a_stored_run_lacks_has_its_default(tmp_path):
    begin_run(tmp_path)
    directory = RunDirectory(str(tmp_path), defaults={"NEW": [5]})
    assert directory.list_differences(IDENTITY | {"NEW": (5,)}) == []
    assert directory.list_differences(IDENTITY | {"NEW": (6,)}) == ["NEW was [5], is [6]"]


def test_path_that_cannot_be_a_directory_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="is a file"):
        begin_run(tmp_path / "file")
    with pytest.raises(UserError, match=r"Cannot write to .*Not a directory"):
        begin_run(tmp_path / "file/run")


def test_error_before_the_run_begins_leaves_no_directory(tmp_path):
    with pytest.raises(UserError), RunDirectory(str(tmp_path / "run")).lock():
        raise UserError
    assert not list(tmp_path.iterdir())


def test_full_disk_gives_one_message_and_leaves_files_unchanged(tmp_path, monkeypatch):
    directory = begin_run(tmp_path)
    directory.write_file("table.csv", b"old")
    expected = read_files(tmp_path)

    def fail_partway(path, content):
        with path.open("wb") as file:
            file.write(content[:1])
        raise OSError(errno.ENOSPC, "")

    monkeypatch.setattr(type(directory.path), "write_bytes", fail_partway)
    with pytest.raises(UserError, match="No space left on device"):
        directory.write_file("table.csv", b"new")
    assert read_files(tmp_path) == expected


def test_run_is_finished_only_while_its_results_match_their_digests(tmp_path):
    directory = begin_run(tmp_path)
    assert directory.read_summary() is None
    directory.finish_run({"a.csv": b"1,2"}, {"finding": "x"})
    assert directory.read_summary()["finding"] == "x"
    (tmp_path / "a.csv").write_bytes(b"1,")
    assert directory.read_summary() is None
