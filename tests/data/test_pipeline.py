import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ddpm
from ddpm.data.pipeline import evaluation_batches, training_batches

COUNT = 23


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    path = tmp_path_factory.mktemp("numbered") / "a.npy"
    np.save(path, np.broadcast_to(np.arange(COUNT, dtype=np.uint8)[:, None, None], (COUNT, 6, 6)))
    return ddpm.prepare(path)


def numbers(dataset, batches):
    return np.stack([batch[:, 0, 0, 0] for batch, _ in dataset.take(batches).as_numpy_iterator()])


@settings(max_examples=6)
@given(batch_size=st.integers(3, 60), seed=st.integers(0, 2**31 - 1))
def test_every_epoch_is_a_fresh_full_shuffle(numbered, batch_size, seed):
    epochs = numbers(training_batches(numbered, batch_size, seed), COUNT).reshape(-1, COUNT)
    assert (np.sort(epochs) == np.arange(COUNT)).all()
    assert len(np.unique(epochs, axis=0)) == len(epochs)


@pytest.mark.parametrize("step", [3, 500_000])
def test_the_step_alone_gives_the_position(numbered, step):
    unbroken = numbers(training_batches(numbered, 8, 0, step - 3), 7)
    np.testing.assert_array_equal(numbers(training_batches(numbered, 8, 0, step), 4), unbroken[3:])


def test_labels_stay_with_their_images(numbered):
    conditions = {"labels": 2 * np.arange(COUNT, dtype=np.int32)}
    for images, told in training_batches(numbered, 8, 0, conditions=conditions).take(5):
        np.testing.assert_array_equal(told["labels"], 2 * images[:, 0, 0, 0])


def test_there_is_no_tuning_thread_to_wait_for_at_the_end(numbered):
    for batches in (training_batches(numbered, 8, 0), evaluation_batches(numbered, 8)):
        assert batches.options().autotune.enabled is False


def test_hosts_read_only_their_share(numbered, monkeypatch):
    whole, sizes, read = numbers(training_batches(numbered, 8, 0), 5), [], numbered.read
    monkeypatch.setattr(numbered, "read", lambda indices: sizes.append(len(indices)) or read(indices))
    halves = [numbers(training_batches(numbered, 8, 0, share=share), 5) for share in (slice(0, 4), slice(4, 8))]
    np.testing.assert_array_equal(np.concatenate(halves, axis=1), whole)
    assert set(sizes) == {4}


@pytest.mark.parametrize("batch_size", [5, COUNT, 40])
def test_evaluation_sees_each_image_once(numbered, batch_size):
    batches = list(evaluation_batches(numbered, batch_size).as_numpy_iterator())
    assert all(len(images) == batch_size for images, _, _ in batches)
    assert np.concatenate([images[mask, 0, 0, 0] for images, _, mask in batches]).tolist() == list(range(COUNT))
    assert np.concatenate([indices[mask] for _, indices, mask in batches]).tolist() == list(range(COUNT))
