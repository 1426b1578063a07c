import numpy as np
import pytest
from support import random_images, write_records

import ddpm

IMAGES = random_images(40)


def test_a_stylegan_folder_gives_its_largest_resolution(tmp_path):
    write_records(tmp_path / "cat-r02.tfrecords", IMAGES[:, ::2, ::2])
    for source in (write_records(tmp_path / "cat-r03.tfrecords", IMAGES), tmp_path):
        images = ddpm.prepare(source)
        np.testing.assert_array_equal(images.read(range(images.count)), IMAGES)


def test_shards_by_pattern(tmp_path):
    write_records(tmp_path / "a.tfrecord-0-of-2", IMAGES[:5])
    write_records(tmp_path / "a.tfrecord-1-of-2", IMAGES[5:])
    np.testing.assert_array_equal(ddpm.prepare(tmp_path / "a.*").read(range(40)), IMAGES)


def test_other_and_damaged_records(tmp_path):
    with pytest.raises(ddpm.UserError, match="not StyleGAN's"):
        ddpm.prepare(write_records(tmp_path / "a.tfrecords", IMAGES, key="image"))
    path = write_records(tmp_path / "b.tfrecords", IMAGES)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ddpm.UserError, match="cut short"):
        ddpm.prepare(path)
