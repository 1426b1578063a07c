import io

import numpy as np
import pytest
from PIL import Image
from support import random_images

from ddpm import UserError
from ddpm.data.writing import write_images
from ddpm.io import files

IMAGES = random_images(5, (4, 6, 3))


def write(path, images=IMAGES):
    write_images(str(path), [images[:2], images[2:]], len(images))


@pytest.mark.parametrize("channels", [1, 3])
def test_a_grid_holds_the_images_row_by_row(tmp_path, channels):
    write(tmp_path / "grid.png", IMAGES[..., :channels])
    picture = np.atleast_3d(Image.open(tmp_path / "grid.png"))
    assert picture.shape == (10, 22, channels)
    np.testing.assert_array_equal(picture[6:10, 8:14], IMAGES[4, ..., :channels])


def test_npz_locally_and_at_a_url(tmp_path):
    for path in (str(tmp_path / "a" / "b.npz"), "ram://written/b.npz"):
        write(path)
        np.testing.assert_array_equal(np.load(io.BytesIO(files.read(path)))["arr_0"], IMAGES)


def test_a_folder_keeps_no_images_of_an_earlier_set_and_all_other_files(tmp_path):
    write(tmp_path)
    (tmp_path / "202401.png").touch()
    write(tmp_path, IMAGES[2:])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["000000.png", "000001.png", "000002.png", "202401.png"]
    np.testing.assert_array_equal(Image.open(tmp_path / "000002.png"), IMAGES[4])


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"\.jpg"):
        write(tmp_path / "grid.jpg")
