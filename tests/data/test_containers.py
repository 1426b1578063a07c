"""Stacks, volumes, archives and tables, each beside what its own library makes of it."""

import json
import pickle
import shutil
import sys
import tarfile
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from PIL import Image
from support import encoded, random_images, tiny_config, write_folder, write_parquet, write_tar

import ddpm
from ddpm.data.opening import training_images

DEEP = np.random.default_rng(0).integers(0, 2**16, (6, 10, 12, 5), np.uint16)
IMAGES = random_images(6)
DICOM, NIFTI = Path(pydicom.__file__).parent / "data" / "test_files", Path(nibabel.__file__).parent / "tests" / "data"


def read(source, **options):
    images = ddpm.prepare(source, **options)
    assert not images.skipped
    return images.read(range(images.count))


def labels_of(source, **options):
    images = ddpm.prepare(source, **options)
    return [images.classes[label] for label in images.labels]


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (DEEP[..., 0], {"compression": "lzw"}, DEEP[..., :1]),
        (DEEP[..., 0].astype(">u2"), {"bigtiff": True}, DEEP[..., :1]),
        (DEEP[..., :3], {"photometric": "rgb"}, DEEP[..., :3]),
        (DEEP[0], {}, DEEP[:1]),
        (DEEP, {}, DEEP),
        (DEEP[..., :1], {}, DEEP[..., :1]),
        (DEEP[0, ..., :1], {}, DEEP[:1, ..., :1]),
        (DEEP[..., :2], {}, DEEP[..., :2]),
        (DEEP[0, ..., :4] | np.uint16([0, 0, 0, 65535]), {}, DEEP[:1, ..., :3]),
        (DEEP[0, ..., :4], {}, DEEP[:1, ..., :4]),
        (DEEP.transpose(0, 3, 1, 2), {"imagej": True, "metadata": {"axes": "ZCYX"}}, DEEP),
        (DEEP.transpose(3, 0, 1, 2), {"ome": True, "metadata": {"axes": "CTYX"}}, DEEP),
        (np.uint8(DEEP[0]).transpose(2, 0, 1), {"imagej": True, "metadata": {"axes": "CYX"}}, np.uint8(DEEP[:1])),
        (IMAGES, {"photometric": "rgb"}, IMAGES),
    ],
)
def test_tiffs_are_read_whole(tmp_path, stored, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    for source in (tmp_path / "a.tif", tmp_path, f"file://{tmp_path}"):
        np.testing.assert_array_equal(read(source), expected, strict=True)


def test_a_16_bit_colour_png_keeps_its_lower_bits(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(DEEP[0, ..., :3].copy()))
    np.testing.assert_array_equal(read(tmp_path), DEEP[:1, ..., :3], strict=True)


@pytest.mark.parametrize(
    "name", ["CT_small.dcm", "MR_small.dcm", "MR_small_RLE.dcm", "rtdose.dcm", "SC_rgb_rle_2frame.dcm"]
)
def test_pydicoms_files(name):
    data = pydicom.dcmread(DICOM / name)
    expected = pydicom.pixels.apply_modality_lut(data.pixel_array, data)
    np.testing.assert_array_equal(
        read(DICOM / name), expected.reshape(-1, data.Rows, data.Columns, data.SamplesPerPixel)
    )


def test_dicom_series_without_extensions_have_splits_and_hounsfield_units(tmp_path):
    for name in ("train/IM0001", "train/1.2.840.7", "test/IM0001"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(DICOM / "CT_small.dcm", tmp_path / name)
    shutil.copy(DICOM / "dicomdirtests" / "DICOMDIR", tmp_path)
    images = ddpm.prepare(tmp_path)
    assert (images.count, images.skipped, images.values) == (2, [], ("int16", (-896, 1167), ()))


@pytest.mark.parametrize("name", ["anatomical.nii", "functional.nii", "example4d.nii.gz", "example_nifti2.nii.gz"])
def test_nibabels_files(name):
    volumes = nibabel.load(NIFTI / name).get_fdata()
    volumes = volumes.reshape(*volumes.shape[:3], -1)
    expected = [volumes[:, :, k, t] for t in range(volumes.shape[3]) for k in range(volumes.shape[2])]
    np.testing.assert_allclose(read(NIFTI / name)[..., 0], expected, rtol=1e-6)


def test_heic_and_what_is_said_without_its_extra(tmp_path, monkeypatch):
    smooth = Image.fromarray(IMAGES[0, :2, :2]).resize((64, 48), Image.Resampling.BICUBIC)
    pillow_heif.from_pillow(smooth).save(tmp_path / "a.HEIC", quality=95)
    assert np.abs(read(tmp_path)[0] - np.asarray(smooth, int)).mean() < 3
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ddpm.UserError, match=r"\[heic\]"):
        ddpm.prepare(tmp_path)


def test_arrays_are_images_unless_they_lie_among_pictures(tmp_path):
    np.save(tmp_path / "a.npy", DEEP[0])
    np.save(tmp_path / "b.npy", DEEP[1])
    np.testing.assert_array_equal(read(tmp_path), DEEP[:2])
    np.testing.assert_array_equal(read(tmp_path, channels=5), DEEP[:2])
    pictures = write_folder(tmp_path, ["a.png", "b.png"])
    np.testing.assert_array_equal(read(tmp_path), pictures)


def test_an_array_that_may_be_slices_or_channels_is_not_guessed_at(tmp_path):
    np.save(tmp_path / "a.npy", volume := DEEP[..., 0])
    with pytest.raises(ddpm.UserError, match="channels or slices"):
        ddpm.prepare(tmp_path)
    np.testing.assert_array_equal(read(tmp_path, channels=1), volume[..., None])
    np.testing.assert_array_equal(read(tmp_path, channels=6), volume.transpose(1, 2, 0)[None])


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_webdataset_shards_with_splits_and_labels(tmp_path, suffix):
    for name, numbers in {"train-000": [0, 1], "train-001": [2, 3], "val-000": [4, 5]}.items():
        members = {f"{i % 2}.png": encoded(IMAGES[i]) for i in numbers} | {"0.cls": b"10\n", "1.json": b'{"label": 9}'}
        write_tar(tmp_path / f"{name}{suffix}", members)
    for source in (tmp_path, tmp_path / f"train-*{suffix}", f"file://{tmp_path}"):
        np.testing.assert_array_equal(read(source), IMAGES[:4])
    assert labels_of(tmp_path, split="val") == ["10", "9"]


@pytest.mark.parametrize("keep", [700, 1024])
def test_a_tar_that_is_cut_short(tmp_path, keep):
    path = write_tar(tmp_path / "a.tar", {f"{i}.png": encoded(image) for i, image in enumerate(IMAGES)})
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ddpm.UserError, match="damaged"):
        ddpm.prepare(path)


def test_a_hugging_face_folder(tmp_path):
    write_parquet(tmp_path / "data" / "train-00000-of-00001-4fa1b3c.parquet", IMAGES[:4], [1, 0, 1, 1])
    write_parquet(tmp_path / "data" / "test-00000-of-00001-9de2.parquet", IMAGES[4:], [-1, -1])
    write_folder(tmp_path, ["banner.png"])
    for source in (tmp_path, f"file://{tmp_path}"):
        np.testing.assert_array_equal(read(source), IMAGES[:4])
    assert labels_of(tmp_path) == ["cat", "dog", "cat", "cat"] and ddpm.prepare(tmp_path, split="test").labels is None


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("version", ["python", "binary"])
@pytest.mark.parametrize("hundred", [False, True])
def test_cifar_archives_run_no_code(tmp_path, version, hundred):
    images, labels, fine = random_images(4, (32, 32, 3)), [1, 0, 0, 1], "fine_" * hundred
    rows = images.transpose(0, 3, 1, 2).reshape(4, -1)
    parts = {"test": slice(3, 4), "train": slice(3)}
    if not hundred:
        parts = {"data_batch_2": slice(1, 3), "test_batch": slice(3, 4), "data_batch_1": slice(1)}
    if version == "python":
        members = {
            name: pickle.dumps({"data": rows[part], f"{fine}labels": labels[part], "a": Trap(tmp_path / "ran")}, 4)
            for name, part in parts.items()
        }
        members["meta" if hundred else "batches.meta"] = pickle.dumps({f"{fine}label_names": [b"ship", b"cat"]}, 4)
    else:
        records = np.column_stack([*[[7] * 4] * hundred, labels, rows]).astype(np.uint8)
        members = {f"{name}.bin": records[part].tobytes() for name, part in parts.items()}
        members["fine_label_names.txt" if hundred else "batches.meta.txt"] = b"ship\ncat\n\n"
    archive = write_tar(tmp_path / "cifar.tar.gz", {f"cifar/{name}": content for name, content in members.items()})
    with tarfile.open(archive) as file:
        file.extractall(tmp_path / "unpacked", filter="data")
    for source in (archive, tmp_path / "unpacked"):
        np.testing.assert_array_equal(read(source), images[:3])
        assert labels_of(source, split="test") == ["cat"] and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "\ufeffFile Name;Label;\r\nsub\\b.png; dog ;\r\n./é.png;cat;\r\n;;\r\n"),
        ("metadata.csv", "sep=\t\nfilename\tdiagnosis\ne\u0301.png\tcat\nsub/b.png\tdog\ngone.png\tfox"),
        ("metadata.jsonl", '{"file_name": "é.png", "label": "cat"}\n\n{"file_name": "sub/b.png", "label": "dog"}'),
        ("dataset.json", json.dumps({"labels": [["é.png", "cat"], ["sub/b.png", "dog"]]})),
    ],
)
def test_labels_in_tables(tmp_path, name, text):
    write_folder(tmp_path / "set" / "train", ["sub/b.png", "é.png"])
    write_folder(tmp_path / "set" / "test", ["c.png"])
    (tmp_path / "set" / "train" / name).write_text(text)
    for source in (tmp_path / "set", shutil.make_archive(tmp_path / "all", "zip", tmp_path / "set")):
        assert labels_of(source) == ["dog", "cat"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (None, "'stray.png' has none"),
        (b"file_name,label\ncat/a.png,x\ndog/a.png,y", "'stray.png' has none"),
        (b"file_name,label\ncat/a.png,x\ncat/a.png,y", "two different labels"),
        (b"file_name,label\ncat/a.png,x, y", "too many fields"),
        (b"file_name,label\ncat/a.png,na\xefve", "CSV UTF-8"),
        (b"id,label\n1,2", "needs a column called file_name"),
        (b"file_name,label\nimages/a.png,2", "names no image that is here"),
    ],
)
def test_what_costs_a_set_its_labels_is_named(tmp_path, table, message):
    write_folder(tmp_path / "set", ["cat/a.png", "dog/a.png", "stray.png"])
    if table:
        (tmp_path / "set" / "metadata.csv").write_bytes(table)
    assert message in ddpm.prepare(tmp_path / "set").summary()
    with pytest.raises(ddpm.UserError, match=message):
        ddpm.train(tiny_config({"model.conditional": True}), tmp_path / "run", data=tmp_path / "set")


def test_a_folder_that_cannot_be_read_says_what_it_holds(tmp_path):
    for name in ("a.czi", "b.czi", "notes.txt"):
        (tmp_path / name).write_text("other")
    with pytest.raises(ddpm.UserError, match=r"2 '\.czi', 1 '\.txt'"):
        ddpm.prepare(tmp_path)


def test_a_split_column_keeps_held_out_images_out(tmp_path):
    images = write_folder(tmp_path / "set", ["a.png", "b.png", "c.png", "d.png"])
    (table := tmp_path / "set" / "metadata.csv").write_text("file_name,Split\na.png,Test\nb.png,train\nc.png,training")
    found = ddpm.prepare(tmp_path / "set")
    np.testing.assert_array_equal(found.read(range(found.count)), images[1:3])
    assert not found.classes and [name for name, _ in found.skipped] == ["d.png"]
    table.write_text(table.read_text(), "utf-16")
    with pytest.raises(ddpm.UserError, match="which images are held out"):
        ddpm.prepare(tmp_path / "set")
    write_parquet(tmp_path / "a.parquet", IMAGES, [0, 1, 0, 1, 0, 0], split=["test", "train"] * 2 + ["test"] * 2)
    np.testing.assert_array_equal(read(tmp_path / "a.parquet"), IMAGES[[1, 3]])
    assert labels_of(tmp_path / "a.parquet") == ["cat", "cat"]


def test_a_validation_stack_inside_the_source_is_left_out(tmp_path):
    for name, stack in {"a.tif": DEEP[:4], "b.tif": DEEP[4:]}.items():
        tifffile.imwrite(tmp_path / name, stack)
    assert (
        training_images(tiny_config({"data.source": str(tmp_path), "data.validation": f"{tmp_path}/b.tif"}).data).count
        == 4
    )


@pytest.mark.parametrize("columns", ["url", "width,height"])
def test_other_columns_do_not_replace_class_folders(tmp_path, columns):
    write_folder(tmp_path, ["cat/a.png", "dog/a.png"])
    (tmp_path / "metadata.csv").write_text(f"file_name,{columns}\ncat/a.png,1\ndog/a.png,2")
    assert labels_of(tmp_path) == ["cat", "dog"]


def test_each_shards_labels_are_its_own_and_masks_are_no_images(tmp_path):
    for shard in range(2):
        table = f"file_name,label\na.png,{shard}.0".encode()
        write_tar(
            tmp_path / f"{shard}.tar",
            {"a.png": encoded(IMAGES[shard]), "a.seg.png": encoded(IMAGES[5]), "metadata.csv": table},
        )
    assert labels_of(tmp_path) == ["0", "1"]
    dotted = {f"img.{i}.png": encoded(IMAGES[i]) for i in range(2)} | {"img.0.cls": b"7", "img.1.cls": b"8"}
    assert labels_of(write_tar(tmp_path / "dotted.tar", dotted)) == ["7", "8"]


def test_an_ome_set_in_several_files_gives_each_plane_once(tmp_path):
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(2)
    )
    sizes = 'SizeX="12" SizeY="10" SizeZ="2" SizeC="1" SizeT="1" DimensionOrder="XYZCT" Type="uint16"'
    for z in range(2):
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{z}"><Image><Pixels {sizes}>{planes}</Pixels></Image></OME>'
        tifffile.imwrite(tmp_path / f"{z}.ome.tif", DEEP[z, ..., 0], description=xml, metadata=None, ome=False)
    np.testing.assert_array_equal(read(tmp_path), DEEP[:2, ..., :1])


def test_a_series_beside_an_archive_is_read_and_mixed_polarity_is_named(tmp_path):
    data = pydicom.dcmread(DICOM / "MR_small.dcm")
    for number in range(4):
        data.PhotometricInterpretation = f"MONOCHROME{1 + number % 2}"
        data.save_as(tmp_path / f"IM{number}")
    write_tar(tmp_path / "report.tar.gz", {"a.png": encoded(IMAGES[0])})
    assert ddpm.prepare(tmp_path).count == 4 and "MONOCHROME1" in ddpm.prepare(tmp_path).summary()
