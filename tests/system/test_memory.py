import hypothesis
import hypothesis.strategies as st
import pytest
from support import gaussian_model, tiny_config

import ddpm
from ddpm.model import DiffusionModel
from ddpm.networks import unet


@pytest.fixture(autouse=True)
def sixteen_gigabytes(monkeypatch):
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 2**22, "SC_PAGE_SIZE": 2**12}.get)


@hypothesis.settings(max_examples=8)
@hypothesis.given(st.lists(st.sampled_from([0.5, 1, 4]), min_size=1, max_size=3), st.integers(1, 2))
def test_the_count_of_weights_is_a_lower_bound(multipliers, blocks):
    config = tiny_config({"model.multipliers": multipliers, "model.blocks": blocks})
    assert 0.2 < unet.footprint(config).weights / DiffusionModel(config).count_params() < 1


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        ({"train.batch_size": 2**20, "data.image_size": 64}, "train.batch_size"),
        ({"model.width": 8192}, "model.width"),
        ({"train.batch_size": 4096, "train.microbatch_size": 4096, "data.image_size": 64}, "train.microbatch_size"),
        ({"data.image_size": 512}, "data.image_size"),
        ({"data.image_size": 448}, "data.image_size"),  # one attention map is 10 GB
    ],
)
def test_training_that_cannot_fit_is_refused_before_any_decoding(tiny_data, tmp_path, monkeypatch, overrides, remedy):
    monkeypatch.setenv("DDPM_CACHE", str(tmp_path / "empty"))
    with pytest.raises(ddpm.UserError, match=f"has 17 GB. Lower {remedy}"):
        ddpm.train(tiny_config(overrides), tmp_path / "run", data=tiny_data)
    assert not list(tmp_path.glob("empty/images/*"))


def test_sampling_that_cannot_fit_is_refused():
    with pytest.raises(ddpm.UserError, match="Lower `image_size`"):
        ddpm.sample(gaussian_model({"data.image_size": 512}), 1)
    with pytest.raises(ddpm.UserError, match="Lower `batch_size`"):
        ddpm.sample(gaussian_model({"data.image_size": 128, "sample.batch_size": 64}), 64)
