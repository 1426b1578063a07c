"""The cache is bounded, and damage to it costs only time."""

import os
import shutil

import numpy as np
import pytest
from support import gaussian_model, interrupt_batch, random_images

import ddpm
from ddpm.data import decoded

DAMAGE = {
    "zeroed": lambda content: bytes(len(content)),
    "cut short": lambda content: content[: len(content) // 2],
    "emptied": lambda content: b"",
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DDPM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def stored(cache):
    return [path for path in cache.rglob("*") if path.is_file() and path.stat().st_size]


def spoil(path, damage):
    """Keeping its time, as a failing disk would."""
    before = path.stat()
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("damage", DAMAGE)
def test_any_damaged_file_is_made_again(cache, tiny_data, small_inception, damage):
    samples = random_images(6, seed=1)

    def results():
        scores = ddpm.evaluate(
            samples=samples, metrics="fid,kid,nearest", reference=tiny_data, features=small_inception
        )
        return scores, ddpm.prepare(tiny_data, image_size=8, channels=3).read(range(21)).tolist()

    expected = results()
    assert len(stored(cache)) == 12  # the images' three files, a note, features and statistics, each sealed
    for path in stored(cache):
        if path.suffix != ".seal" or damage == "zeroed":
            spoil(path, damage)
            assert results() == expected, path


def test_an_interrupted_jobs_damaged_samples_are_drawn_again(cache, tmp_path, monkeypatch):
    model = gaussian_model({"sample.batch_size": 2})
    interrupt_batch(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        ddpm.save_samples(model, tmp_path / "a.npz", 4, steps=1)
    spoil(next(path for path in stored(cache) if not path.suffix), "zeroed")
    ddpm.save_samples(model, tmp_path / "a.npz", 4, steps=1)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npz")["arr_0"], ddpm.sample(model, 4, steps=1))


def test_damage_during_a_job_stops_it(tiny_data):
    images = ddpm.prepare(tiny_data)
    images.path.write_bytes(bytes(images.path.stat().st_size))
    os.utime(images.path, (0, 0))
    with pytest.raises(OSError, match="changed while it was in use"):
        images.read([0])


def test_a_copied_cache_is_still_good(cache, tiny_data, tmp_path, monkeypatch):
    expected = ddpm.prepare(tiny_data).digest
    monkeypatch.setenv("DDPM_CACHE", str(shutil.copytree(cache, tmp_path / "copy")))
    monkeypatch.delattr(decoded, "_decode")
    assert ddpm.prepare(tiny_data).digest == expected


def test_an_array_leaves_nothing_behind(cache):
    ddpm.evaluate(samples=random_images(4, seed=1), metrics="nearest", reference=random_images(4))
    assert not [path for path in cache.rglob("*") if path.is_file()]


def test_the_least_recently_used_go_but_not_the_largest_nor_other_peoples_files(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("DDPM_CACHE_GB", "0.00045")
    (cache / "images").mkdir(parents=True)
    (cache / "images" / "holiday.jpg").write_bytes(bytes(10**6))

    def prepare(name, count=1000):
        if not (path := tmp_path / f"{name}.npy").exists():
            np.save(path, random_images(count))
        return ddpm.prepare(path)

    sets = {"huge": prepare("huge", 9000), **{name: prepare(name) for name in "abac"}}
    assert [name for name, images in sets.items() if images.path.exists()] == ["huge", "a", "c"]
    np.testing.assert_array_equal(sets["b"].read(range(1000)), random_images(1000))  # a job that has it open goes on
    assert (cache / "images" / "holiday.jpg").exists()
