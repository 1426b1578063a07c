"""We delete only what we wrote, never what we read, and replace a thing only once its successor is whole."""

import errno
import itertools
import os
import resource
import shutil

import numpy as np
import pytest
from PIL import Image
from support import before_each_batch, contents, gaussian_model, random_images, tiny_config, write_folder

import ddpm
from ddpm.cli.main import run
from ddpm.data import writing
from ddpm.io import files, outputs

NUMBERED = [f"{index:06d}.png" for index in range(6)]


@pytest.fixture(scope="module")
def model():
    return gaussian_model()


@pytest.fixture
def own(tiny_run, tiny_data, tmp_path, monkeypatch):
    """A working folder with a run `r`, whose data is `own`, and other things that can be read."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_run, "r")
    for path in tmp_path.glob("r/checkpoints/*/checkpoint.json"):
        path.write_text(path.read_text().replace(str(tiny_data), str(tmp_path / "own")))
    writing.write_images("own", [random_images(6)], 6)  # even our own samples are data, once a run has read them
    write_folder(tmp_path, ["elsewhere/a.png", "single.png", "mask.png"])
    Image.fromarray(np.eye(8, dtype=bool)).save("mask.png")
    os.symlink(tmp_path / "elsewhere", "own/more")
    os.symlink(tmp_path / "single.png", "own/single.png")
    os.symlink("own", "link")
    np.savez("d.npz", random_images(6))
    ddpm.export(ddpm.load("r"), "exported")
    return tmp_path


@pytest.mark.parametrize(
    "line",
    [
        "sample --ckpt r --num 4 --out own",
        "sample --ckpt r --out link",
        "sample --ckpt r --out own/grid.png",
        "sample --ckpt r --out elsewhere/new",
        "sample --ckpt r --out single.png",
        "vary --ckpt exported own/000004.png --out own",
        "vary --ckpt exported link/000004.png --out own/000004.png",
        "vary --ckpt exported d.npz --out d.npz",
        "inpaint --ckpt exported single.png --mask mask.png --out mask.png",
        "interpolate --ckpt exported single.png mask.png --steps 2 --out single.png",
        "prepare --data d.npz --out d.npz",
        "prepare --data d.npz --out ./elsewhere/../d.npz",
        "evaluate --samples own --reference d.npz --save_stats d.npz",
        "evaluate --samples d.npz --reference own --save_stats d.npz",
        "evaluate --ckpt r --metrics loss --out link/scores",
        "calibrate --ckpt r --out r/checkpoints/step-00000006/checkpoint.json",
        "export --ckpt exported --out exported",
        "export --ckpt r --out own/model",
    ],
)
def test_an_output_that_overlaps_an_input_is_refused(own, line, capsys):
    before = contents(own)
    assert run([*line.split(), "--overwrite"]) == 2
    assert "overlaps" in capsys.readouterr().err and contents(own) == before


def test_a_pillow_images_file_is_an_input_too(own):
    with pytest.raises(ddpm.UserError, match="overlaps"):
        ddpm.vary(ddpm.load("exported"), Image.open("own/000003.png"), out="own", overwrite=True)


@pytest.mark.parametrize(
    ("data", "workdir"), [("link", "own/run"), ("own", "link/run"), ("own", "elsewhere/run"), ("r/samples", "r")]
)
def test_a_run_never_writes_among_its_data(own, data, workdir):
    for settings in ({"data.source": data}, {"data.source": "d.npz", "data.validation": data}):
        with pytest.raises(ddpm.UserError, match="join its own data"):
            ddpm.train(tiny_config(settings), workdir)


def test_numbered_pictures_that_we_did_not_write_are_never_replaced(model, tmp_path):
    write_folder(tmp_path, NUMBERED[3:])
    before = contents(tmp_path)
    with pytest.raises(ddpm.UserError, match=r"000003\.png, which .* did not write"):
        ddpm.save_samples(model, tmp_path, 4, steps=1, overwrite=True)
    ddpm.save_samples(model, tmp_path, 3, steps=1, overwrite=True)
    ddpm.save_samples(model, tmp_path, 1, steps=1, overwrite=True)
    assert contents(tmp_path).keys() - before.keys() == {"000000.png"} and before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("format", ["ddpm", "diffusers", "saved_model"])
def test_an_export_that_fails_leaves_the_earlier_one(tiny_run, tmp_path, format):
    ema, raw, out = ddpm.load(tiny_run), ddpm.load(tiny_run, "raw"), tmp_path / "model"
    options = {"steps": 1} if format == "saved_model" else {}
    ddpm.export(ema, out, format, **options)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(Exception, match="File too large"):
            ddpm.export(raw, out, format, overwrite=True, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before
    ddpm.export(raw, out, format, overwrite=True, **options)
    assert contents(tmp_path).keys() == before.keys() and contents(tmp_path) != before


def test_an_export_replaces_only_an_export_and_spares_a_repository(tiny_run, tmp_path):
    model = ddpm.load(tiny_run)
    ddpm.export(model, tmp_path, "diffusers")
    (tmp_path / ".gitattributes").write_text("mine")
    ddpm.export(model, tmp_path, "diffusers", overwrite=True)
    assert (tmp_path / ".gitattributes").read_text() == "mine"
    (tmp_path / "unet" / "notes.txt").touch()
    with pytest.raises(ddpm.UserError, match=r"unet/notes\.txt"):
        ddpm.export(model, tmp_path, "diffusers", overwrite=True)
    (tmp_path / "unet" / "notes.txt").unlink()
    (tmp_path / "model_index.json").write_text('{"_class_name": "DDPMPipeline"}')
    with pytest.raises(ddpm.UserError, match="did not export"):
        ddpm.export(model, tmp_path, "diffusers", overwrite=True)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("earlier", ["nothing", "samples", "samples and a note"])
def test_a_kill_at_any_moment_never_leaves_a_mix_or_blocks_the_rerun(tmp_path, monkeypatch, earlier):
    old, new = random_images(3), random_images(2, seed=1)

    def write(out, images, overwrite):
        with writing.claimed(str(out), len(images), overwrite, [], writes=True):
            writing.write_images(str(out), [images], len(images))

    def shown(out):
        return [np.asarray(Image.open(path)).tobytes() for path in sorted(out.glob("[!.]*.png"))]

    for moment in itertools.count():
        out, calls = tmp_path / str(moment) / "out", itertools.count()
        if earlier != "nothing":
            write(out, old, False)
        if "note" in earlier:
            (out / "note.txt").write_text("mine")

        def dying(operation, calls=calls, moment=moment):
            def call(*arguments, **options):
                if next(calls) >= moment:  # and so nothing is cleared up either
                    raise Killed
                return operation(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "remove", "unlink", "rmdir"):
                patch.setattr(os, name, dying(getattr(os, name)))
            try:
                write(out, new, earlier != "nothing")
                break
            except Killed:
                pass
        sets = [[image.tobytes() for image in images] for images in (old, new)]
        if outputs.is_unfinished(str(out)):
            assert "note" in earlier and any(set(shown(out)) <= set(whole) for whole in sets)
            with pytest.raises(ddpm.UserError, match="didn't finish"):
                ddpm.prepare(out)
        else:
            assert shown(out) in [*sets, []]
        if shown(out) != sets[1]:
            write(out, new, earlier != "nothing" and not outputs.is_unfinished(str(out)))
            assert sorted(contents(out.parent)) == [
                f"out/{name}" for name in NUMBERED[:2] + ["note.txt"] * ("note" in earlier)
            ]
        assert shown(out) == sets[1]
    assert moment > 3


def test_a_folder_at_a_url_is_replaced(tmp_path):
    for images in (random_images(3), random_images(2, seed=1)):
        writing.write_images(f"file://{tmp_path}/out", [images], len(images))
    assert sorted(contents(tmp_path)) == ["out/000000.png", "out/000001.png"]
    np.testing.assert_array_equal(Image.open(tmp_path / "out" / "000001.png"), images[1])


@pytest.mark.parametrize("name", ["out", "out.npz"])
def test_a_second_job_with_the_same_output_is_refused(model, tmp_path, monkeypatch, name):
    def start_another(_):
        with pytest.raises(ddpm.UserError, match="Another job is writing"):
            ddpm.save_samples(model, tmp_path / name, 2, steps=1, seed=1, overwrite=True)

    before_each_batch(monkeypatch, start_another)
    ddpm.save_samples(model, tmp_path / name, 2, steps=1)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_failed_write_leaves_the_earlier_file_and_a_link_stays_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    files.write(str(tmp_path / "link"), b"old")
    with pytest.raises(OSError, match="full"), files.writing(str(tmp_path / "link")) as file:
        file.write(b"new")
        raise OSError(errno.ENOSPC, "full")
    assert (tmp_path / "link").is_symlink() and contents(tmp_path) == {"link": b"old", "target": b"old"}
