import numpy as np
import pytest
from support import random_model, tiny_config, write_folder

import ddpm
from ddpm import UserError
from ddpm.data.labels import class_numbers, renumbered

CLASSES = ["Bag", "Ankle boot", "tench, Tinca tinca"]


@pytest.mark.parametrize(
    ("typed", "numbers"),
    [
        ("Bag", [0]),
        ("ankle BOOT", [1]),
        (2, [2]),
        ("1, bag", [1, 0]),
        ("tench, Tinca tinca", [2]),
        (np.array([2, 0]), [2, 0]),
        (["Bag", 1], [0, 1]),
    ],
)
def test_names_and_numbers(typed, numbers):
    assert class_numbers(CLASSES, typed).tolist() == numbers


@pytest.mark.parametrize("typed", ["boot", 3, -1, 0.5, "", []])
def test_an_unknown_label_lists_the_valid_ones(typed):
    with pytest.raises(UserError, match="Choose from: 0 Bag, 1 Ankle boot, 2 tench"):
        class_numbers(CLASSES, typed)


def test_names_that_are_numbers_are_never_taken_for_places():
    assert class_numbers(["1", "10", "2"], [1, 2, "10"]).tolist() == [0, 2, 1]
    with pytest.raises(UserError, match="Choose from: 1, 10, 2"):
        class_numbers(["1", "10", "2"], 0)


def test_a_data_sets_labels_are_matched_by_name_or_number():
    assert renumbered(np.array([1, 0, 1]), ["Ankle boot", "Bag"], CLASSES).tolist() == [0, 1, 0]
    assert renumbered(np.array([2, 0]), ["0", "1", "2"], CLASSES).tolist() == [2, 0]


def test_a_name_is_the_same_with_leading_zeros_or_macos_accents():
    assert class_numbers(["007", "cafe\u0301"], [7, "Caf\u00e9"]).tolist() == [0, 1]


@pytest.mark.parametrize("names", [list(map(str, range(12))), ["001", "002", "010"], ["cat", "dog", "emu"]])
def test_a_label_means_the_same_in_a_folder_an_npz_and_a_model(tmp_path, names):
    write_folder(tmp_path / "set", [f"{name}/a.png" for name in names])
    assert ddpm.prepare(tmp_path / "set", tmp_path / "set.npz").classes == names
    # Numbered as an earlier release did, or in any other order.
    model = random_model(tiny_config({"model.conditional": True, "model.classes": sorted(names, reverse=True)}))
    ddpm.save_samples(model, tmp_path / "samples.npz", 2, steps=1, labels=[names[2], names[-1]])
    for file, expected in [("set.npz", sorted(names)), ("samples.npz", [names[2], names[-1]])]:
        stored = np.load(tmp_path / file)
        if names[0].isdecimal():
            assert stored["arr_1"].tolist() == list(map(int, expected))
        else:
            assert stored["classes"][stored["arr_1"]].tolist() == expected
    folder, npz = (ddpm.evaluate(model, "loss", tmp_path / source) for source in ("set", "set.npz"))
    assert folder["loss"] == npz["loss"] and "given their labels" in npz["likelihood_images"]
