"""Held-out images are never trained on."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import random_images, shared, tiny_config, write_folder, write_records

import ddpm
from ddpm.data import splits
from ddpm.data.opening import training_images
from ddpm.model import Origin


def select(layout, split="train", source="/data/set"):
    """The folders that are read, where each in `layout` holds one picture."""
    files = {f"{folder}/{index}.png": tuple(folder.split("/")) for index, folder in enumerate(layout.split(","))}
    return ",".join(path.rpartition("/")[0] for path in splits.select(source, split, files, files).chosen)


def everything(images):
    return images.read(range(images.count))


def test_the_reported_layouts(tmp_path):
    subprocess.run([sys.executable, shared("inputs/make_reported_inputs.py"), tmp_path], check=True)
    for case in ("coco", "cycle", "kaggle", "val_among_classes"):
        images = ddpm.prepare(tmp_path / case)
        np.testing.assert_array_equal(everything(images), np.load(tmp_path / "expected.npz")[case], case)
        assert images.classes == (["cats", "dogs"] if case == "val_among_classes" else [])
        assert "not read: the split" in images.summary() and "(8 files)" in images.summary()
        assert ddpm.prepare(tmp_path / case, split="all").count == 24


@pytest.mark.parametrize(
    ("layout", "training"),
    [
        ("train2017,val2017,test2017", "train2017"),
        ("trainA,trainB,testA,testB", "trainA,trainB"),
        ("traina,testa", "traina"),
        ("TrainSet,TestSet", "TrainSet"),
        ("trainset,valset", "trainset"),
        ("Training Data,Validation Data", "Training Data"),
        ("seg_train/a,seg_test/a,seg_pred", "seg_train/a"),
        ("DIV2K_train_HR,DIV2K_valid_HR", "DIV2K_train_HR"),
        ("cifartrain,cifartest", "cifartrain"),
        ("imagesTr,imagesTs", "imagesTr"),
        ("train,dev", "train"),
        ("trainval,test", "trainval"),
        ("train,val,trainval", "train"),
        ("train,valid,invalid", "train"),
        ("cats,dogs,held_out", "cats,dogs"),
        ("cats,dogs,evaluation", "cats,dogs"),
        ("cats,dogs,val_test", "cats,dogs"),
        ("train/control,train/test,val/control,val/test", "train/control,train/test"),
        ("cats,dogs,holdout", "cats,dogs"),
        ("cats,dogs,cats_test", "cats,dogs"),
        ("cats,cats,cats/val,dogs", "cats,cats,dogs"),
        ("train/a,train/b,train/val,test/a", "train/a,train/b"),
        ("train/bus,train/test_tube,test/bus", "train/bus,train/test_tube"),
        ("train_test_split/train,train_test_split/test", "train_test_split/train"),
    ],
)
def test_a_split_is_a_word_in_a_name(layout, training):
    assert select(layout) == training


@pytest.mark.parametrize(
    "layout",
    [
        "latest,trains,contest,valley,interval,oval,trainer,restraint",
        "trains,tests",
        "valid,invalid",
        "bus,train,bullet_train",
        "dev,ops",
        "test/cats,test/dogs",
        "my_test_project/cats,my_test_project/dogs",
    ],
)
def test_classes_are_not_taken_for_splits(layout):
    assert select(layout) == layout


@pytest.mark.parametrize(
    "layout", ["cats,dogs,test_tube", "control,test", "train,final_test", "bullet_train,test_tube"]
)
def test_what_may_be_either_is_refused_with_a_way_out(layout):
    with pytest.raises(ddpm.UserError, match=r"may be held out.*'all'"):
        select(layout)
    assert select(layout, "all") == layout


def test_inside_a_training_folder_a_test_tube_is_a_class():
    assert select("cats,test_tube", source="/imagenet/train") == "cats,test_tube"
    with pytest.raises(ddpm.UserError, match="may be held out"):
        select("cats,dogs,val_photos", source="/my_training_set")


@given(
    st.sampled_from(["", "coco", "my photos", "2017"]),
    st.sampled_from(["_", "-", " ", "."]),
    st.sampled_from(["", "2017", "set", "images", "A", "256px"]),
    st.sampled_from(["test", "val", "valid", "validation", "testing"]),
    st.sampled_from([str.lower, str.upper, str.title]),
)
def test_however_it_is_joined(before, joint, after, held_out, case):
    train, other = (joint.join(filter(None, [before, case(word), after])) for word in ("train", held_out))
    assert select(f"{train},{other}") == train


def test_classes_keep_their_names_in_every_split(tmp_path):
    write_folder(tmp_path, ["trainA/1.png", "trainB/1.png", "testA/1.png", "testB/1.png"])
    assert ddpm.prepare(tmp_path).classes == ddpm.prepare(tmp_path, split="test").classes == ["A", "B"]


def test_splits_in_the_names_of_files(tmp_path):
    images = write_folder(tmp_path / "training_data", ["test_01.png", "train_01.png", "train_02.png"])
    np.testing.assert_array_equal(everything(ddpm.prepare(tmp_path / "training_data")), images[1:])
    images = write_folder(tmp_path / "pets", ["cat_1.png", "dog_1.png", "cat_val_1.png", "dog_val_1.png"])
    np.testing.assert_array_equal(everything(ddpm.prepare(tmp_path / "pets")), images[:2])
    write_folder(tmp_path / "photos", ["beach.png", "test.png", "tree.png"])
    assert ddpm.prepare(tmp_path / "photos").count == 3


@pytest.mark.parametrize(
    "names",
    [
        ("train.tfrecords", "test.tfrecords"),
        ("cat-train-r03.tfrecords", "cat-test-r03.tfrecords"),
        ("train-00000-of-00001.tfrecord", "test-00000-of-00001.tfrecord"),
        ("a-train.tfrecord-0-of-1", "a-test.tfrecord-0-of-1"),
    ],
)
def test_record_files_have_splits_too(tmp_path, names):
    images = random_images(7)
    write_records(tmp_path / names[0], images[:5])
    write_records(tmp_path / names[1], images[5:])
    for source in (tmp_path, tmp_path / "*"):
        np.testing.assert_array_equal(everything(ddpm.prepare(source)), images[:5])
    np.testing.assert_array_equal(everything(ddpm.prepare(tmp_path, split="test")), images[5:])


def test_a_validation_set_inside_the_source_is_left_out(tmp_path):
    images = write_folder(tmp_path / "set", ["a.png", "b.png", "kept back/c.png"])
    (tmp_path / "link").symlink_to(tmp_path / "set" / "kept back")
    (tmp_path / "records").mkdir()
    write_records(tmp_path / "records" / "a.tfrecords", images[:2])
    write_records(tmp_path / "records" / "b.tfrecords", images[2:])
    for source, validation in [("set", "set/kept back"), ("set", "link"), ("records", "records/b.tfrecords")]:
        config = tiny_config({"data.source": str(tmp_path / source), "data.validation": str(tmp_path / validation)})
        np.testing.assert_array_equal(everything(training_images(config.data)), images[:2])
    assert ddpm.prepare(tmp_path / "set").count == 3


def test_validation_images_that_were_trained_on_are_counted(tiny_run, tiny_data, tmp_path):
    model, trained_on, others = ddpm.load(tiny_run), np.load(tiny_data), random_images(5, seed=1)
    held_out = write_folder(tmp_path / "val", [f"{index}.png" for index in range(5)], seed=2)
    assert ddpm.evaluate(model, "loss", validation=held_out)["validation_in_training"] == 0
    Image.fromarray(trained_on[3]).save(tmp_path / "val" / "copy.png")
    Image.fromarray(trained_on[7, :, ::-1]).save(tmp_path / "val" / "mirrored.png")
    for reference in (None, None, others):  # the second is read back
        results = ddpm.evaluate(model, "loss", reference, validation=tmp_path / "val", out=tmp_path / "out")
        assert results["validation_in_training"] == 2 and sum("2 of the 7" in note for note in results["notes"]) == 1


@pytest.mark.parametrize("held_out", ["val2017", "test_tube"])
def test_a_stored_run_that_read_a_whole_folder_is_scored_as_such(tiny_run, tmp_path, held_out):
    write_folder(tmp_path, ["train2017/a.png", "train2017/b.png", f"{held_out}/c.png"])
    model = ddpm.load(tiny_run)
    model.config = ddpm.load_config(model.config, {"data.source": str(tmp_path)})
    model.origin = Origin(data_digest=ddpm.prepare(tmp_path, split="all").digest)
    results = ddpm.evaluate(model, "loss", validation=tmp_path / held_out)
    assert (results["reference_count"], results["validation_in_training"]) == (3, 1)
