"""What is committed is on the disk, and damage is found and mended."""

import itertools
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

import pytest

from mahalpipe.scoring import staging
from mahalpipe.storage import Store

from faults import Killed, failing_at, zero_a_block
from support import ROOT, add_day, work


def test_everything_is_flushed_before_what_relies_on_it(site, monkeypatch):
    add_day(site, 1), add_day(site, 2)
    dirty = set()  # files and folders that a power cut could still spoil
    write, move, fsync = Store.write, Store.move, os.fsync

    def inode(path):
        return Path(path).stat().st_ino

    def checked_write(store, path, data):
        if path.endswith("journal.json"):
            staging = site.output / "_state/staging"
            assert set(map(inode, [staging, *staging.iterdir()])) <= flushed
        if path.endswith("_SUCCESS"):
            assert not dirty
        write(store, path, data)

    def checked_move(store, source, target):
        assert inode(site.output / "_state/journal.json") in flushed
        move(store, source, target)
        dirty.update(
            inode(each) for each in Path(target).parents if site.output in (each, *each.parents)
        )

    def noted_fsync(descriptor):
        fsync(descriptor)
        flushed.add(os.fstat(descriptor).st_ino)
        dirty.discard(os.fstat(descriptor).st_ino)

    flushed = set()
    monkeypatch.setattr(Store, "write", checked_write)
    monkeypatch.setattr(Store, "move", checked_move)
    monkeypatch.setattr(os, "fsync", noted_fsync)
    assert len(site.result()) == 200


def empty_last_commit(site, earlier):
    for pattern in ("scores/day=2/*", "*.json", "_state/*.json"):
        for path in site.output.glob(pattern):
            path.write_bytes(b"")


def stale_manifest(site, earlier):
    (site.output / "_state/manifest.json").write_bytes(earlier)


def zeroed_block(site, earlier):
    time.sleep(0.02)  # the file system's clock is coarse
    zero_a_block(next(site.output.glob("scores/day=2/*")))


def nothing_but_empty_files(site, earlier):
    empty_last_commit(site, earlier)
    shutil.rmtree(site.output / "_state")


@pytest.mark.parametrize("rescore", [None, "new"])
@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    "damage", [empty_last_commit, stale_manifest, zeroed_block, nothing_but_empty_files]
)
def test_damage_is_mended(site, rescore, force, damage):
    keys = {"output": {"rescore": rescore}, "train": {"where": "day = 1"}}
    add_day(site, 1)
    site.run(**keys)
    earlier = (site.output / "_state/manifest.json").read_bytes()
    add_day(site, 2)
    expected = site.result(**keys)
    damage(site, earlier)
    assert site.result(force=force, **keys) == expected
    assert work(site.run(**keys)) == (0, 0)


def test_damage_with_no_input_to_mend_it_is_named_on_every_run(site):
    add_day(site, 1), add_day(site, 2)
    site.run(output={"rescore": "new"})
    shutil.rmtree(site.input / "day=2")
    zeroed_block(site, None)
    for day in (3, 4):
        add_day(site, day)
        site.summary = site.run(output={"rescore": "new"})
        assert site.warned("damaged", "day=2/part-")


def test_a_staged_file_that_never_reached_the_disk_is_not_published(site, monkeypatch):
    add_day(site, 1)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Store, "flush", lambda *_: (_ for _ in ()).throw(Killed()))
        site.run()
    zero_a_block(next(site.output.glob("_state/staging/*.parquet")))
    assert work(site.run()) == (0, 1)


def test_what_a_killed_run_staged_is_cleared_before_more_is_written(site, monkeypatch):
    add_day(site, 1), add_day(site, 2)
    with failing_at(5, Killed(), True), pytest.raises(Killed):
        site.run(engine={"workers": 1})
    left = list(site.output.glob("_state/staging/*.parquet"))
    write = staging.write_scores

    def checked(*arguments, **options):
        assert left and not any(path.exists() for path in left)
        return write(*arguments, **options)

    monkeypatch.setattr(staging, "write_scores", checked)
    site.run(outliers={"alpha": 0.2})


def test_clutter_in_the_output_is_left_alone(site):
    add_day(site, 1)
    site.write(b"x", "Thumbs.db", "out")
    site.run()
    clutter = site.write(b"x", "scores/day=1/Thumbs.db", "out")
    site.run(force=True, outliers={"alpha": 0.2})
    assert clutter.exists()


def test_the_manuals_check_for_readers_never_passes_on_a_partial_result(site):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/outputs.md").read_text(), re.S)[1]
    exec(code, names := {})
    add_day(site, 1), add_day(site, 2)
    site.run()
    assert names["read_whole"](site.output, lambda _: len(site.scores())) == 200
    for step in itertools.count():
        site.run()
        before = site.scores()

        def read(_, step=step):
            with failing_at(step, Killed(), True) as counter, suppress(Killed):
                site.run(outliers={"alpha": 0.5})
            read.done = next(counter) <= step
            return sorted(site.output.glob("scores/*/*"))

        files = sorted(site.output.glob("scores/*/*"))
        with suppress(RuntimeError, FileNotFoundError):
            assert names["read_whole"](site.output, read) == files and site.scores() == before
        if read.done:
            break
