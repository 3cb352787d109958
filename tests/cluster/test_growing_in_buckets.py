"""A study that grows in a bucket loses nothing, wherever its uploads stop."""

import contextlib
import shutil

import pytest

import raysim
from raysim.config import yaml_io
from raysim.runs.directory import RunDirectory
from raysim.storage import buckets
from raysim.tuning.study import _supersede_run
from tests.reporting.stored_studies import STORED


def upload(folder, url):
    remote = buckets.Remote.at(url)
    shutil.copytree(folder, remote.copy)
    remote.upload(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return remote


def contents(remote):
    return {name: remote.read(name) for name in remote.listing() if "/." not in f"/{name}"}


@contextlib.contextmanager
def killed_after(transfers, monkeypatch):
    """Of the batch of uploads or deletions that the kill meets, half is done."""
    each = buckets.Remote._each
    left = [transfers]

    def failing(remote, verb, action, names):
        names = list(names)
        if verb == "read" or not names:
            return each(remote, verb, action, names)
        left[0] -= 1
        if left[0] >= 0:
            return each(remote, verb, action, names)
        each(remote, verb, action, names[: len(names) // 2] if left[0] == -1 else [])
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(buckets.Remote, "_each", failing)
        yield


@pytest.mark.slow
def test_a_study_grows_from_another_machine_after_kills(warm_ray, bucket, lose_working_copies, monkeypatch):
    remote = upload(STORED / "version-4/study", bucket)
    before = contents(remote)
    base = yaml_io.read_mapping(STORED / "version-4/study/study.yaml")["base"]
    spec = {"base": base, "axes": {"method": {"changed": {"client.lr": 0.2}}}, "seeds": 1}
    for transfers in (0, 2, 3):
        lose_working_copies()
        with killed_after(transfers, monkeypatch):
            raysim.study(spec, out=bucket, progress=False)
        lose_working_copies()
        study = raysim.load(bucket)
        assert list(study.cells[0].labels) == list(study.settings["axes"])
    assert raysim.study(spec, out=bucket, progress=False).results.directory.tolist() == ["cells/001-changed/seed-0"]
    after = contents(remote)
    assert all(after[name] == content for name, content in before.items() if name.startswith("cells/"))
    assert before["results.csv"] in after.values() and before["study.yaml"] in after.values()
    lose_working_copies()
    (work, _) = raysim.plan_study(spec, ["client.lr=0.1"], out=bucket)
    assert (work.status, work.folder, work.runs) == ("kept", "000-0-1", 0)


@pytest.mark.parametrize("transfers", range(4))
@pytest.mark.slow
def test_a_superseded_run_is_whole_under_one_of_its_names(bucket, lose_working_copies, monkeypatch, transfers):
    remote = upload(STORED / "version-5/study/cells/000-0-1", bucket)
    remote.write("seed-0/attack/attack.json", b"{}")
    before = contents(remote)
    with killed_after(transfers, monkeypatch):
        _supersede_run(RunDirectory(f"{bucket}/seed-0"))
    lose_working_copies()
    buckets.Remote.at(bucket).update_copy(remote.listing())
    _supersede_run(RunDirectory(f"{bucket}/seed-0"))
    after = contents(remote)
    assert not any(name.startswith("seed-0") for name in after)
    assert any(
        all(after.get(f"superseded-{count}-{name}") == content for name, content in before.items()) for count in (1, 2)
    )
