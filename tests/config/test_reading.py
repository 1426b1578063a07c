import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpm import Config, UserError, load_config
from ddpm.config.reading import PRESETS

TEXT = "train:\n  learning_rate: 3e-4\n  steps: 1e3\ndata:\n  image_size: [24, 32]\n"


def load(tmp_path, content, overrides=()):
    path = tmp_path / "config.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(path, overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    config = load(tmp_path, TEXT.replace("\n", newline).encode(encoding))
    assert (config.train.learning_rate, config.train.steps, config.data.image_size) == (3e-4, 1000, (24, 32))


def test_numbers_are_decimal(tmp_path):
    config = load(tmp_path, "seed: 010\ntrain:\n  steps: 800_000\nmodel:\n")
    assert (config.seed, config.train.steps) == (10, 800_000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  learning_rat: 1", "Did you mean 'train.learning_rate'"),
        ("trian:\n  steps: 1", "Did you mean 'train'"),
        ("steps: 1", "Did you mean 'train.steps'"),
        ("train.steps: 1", "indented under 'train:'"),
        ("train:\n  steps: 1\n  steps: 2", "line 3.*'steps' is already set on line 2"),
        ("train:\n\tsteps: 1", "spaces, not tabs"),
        ("train:\n  steps:\u00a01\n  batch_size: 2", "no-break space"),
        ("train:\n  steps: 0", "train.steps can't be 0"),
        ("train:\n  steps: yes", "train.steps can't be True"),
        ("train:\n  steps: 1:30", "train.steps can't be '1:30'"),
        ("train:\n  learning_rate: .nan", "finite"),
        ("train:\n  learning_rate: 0,001", "valid number"),
        ("train: 5", "section"),
        ("diffusion:\n  schedule: cosin", "Did you mean 'cosine'"),
        ("diffusion:\n  variance: learned", "set it to 'hybrid' or 'kl'"),
        ("model:\n  attention_levels: [16]", "not resolutions"),
        ("model:\n  groups: 7", "must divide"),
        ("model:\n  block_size: 3", "must divide data.image_size"),
        ("", "holds no settings"),
        (b"# caf\xe9\nseed: 1", "Save it as UTF-8"),
        pytest.param("#" * 2**21, "over 1 MB", id="huge"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text)


@given(st.floats(1e-9, 1), st.integers(1, 10**9))
def test_overrides_arrive_as_typed(rate, steps):
    config = load_config("cifar10", [f"train.learning_rate={rate}", f"train.steps={steps}"])
    assert (config.train.learning_rate, config.train.steps) == (rate, steps)


def test_a_malformed_override_is_explained():
    with pytest.raises(UserError, match="key=value"):
        load_config("cifar10", ["train.steps"])
    with pytest.raises(UserError, match="Unknown setting"):
        load_config("cifar10", ["train.steps.x=1"])


@pytest.mark.parametrize("path", sorted(PRESETS.glob("*.yaml")), ids=lambda path: path.stem)
def test_presets_load_by_name_and_survive_being_stored(path):
    config = load_config(path.stem)
    assert config == load_config(path) == Config.model_validate_json(config.model_dump_json())


@pytest.mark.parametrize(
    ("name", "steps", "batch", "rate", "dropout", "variance", "flip"),
    [
        ("cifar10", 800_000, 128, 2e-4, 0.1, "fixedlarge", True),
        ("celebahq256", 500_000, 64, 2e-5, 0, "fixedsmall", True),
        ("lsun_bedroom", 2_400_000, 64, 2e-5, 0, "fixedsmall", False),
        ("lsun_bedroom_large", 1_150_000, 64, 2e-5, 0, "fixedsmall", False),
        ("lsun_cat", 1_800_000, 64, 2e-5, 0, "fixedsmall", True),
        ("lsun_church", 1_200_000, 64, 2e-5, 0, "fixedsmall", True),
    ],
)
def test_the_papers_settings(name, steps, batch, rate, dropout, variance, flip):
    config = load_config(name)
    assert (config.train.steps, config.train.batch_size, config.train.learning_rate) == (steps, batch, rate)
    assert (config.model.dropout, config.diffusion.variance, config.data.flip) == (dropout, variance, flip)
    assert [config.data.image_size[0] >> level for level in config.model.attention_levels] == [16]
    assert (config.model.norm_groups, config.sample.sampler) == (32, "ancestral")


@pytest.mark.parametrize("text", ["/data/photos #2", "2024.10", "007", "no", "1e3", "*.tfrecords", "a: b", "[old]"])
def test_text_is_set_as_it_was_typed(text):
    assert load_config("cifar10", [f"data.source={text}"]).data.source == text


def test_text_in_files_and_lists_is_kept_too(tmp_path):
    text = "data:\n  source: 2024.10  # a comment\n  validation: null\nmodel:\n  conditional: true\n"
    config = load(tmp_path, f"{text}  classes: [007, no, 1.10, null]")
    assert (config.data.source, config.data.validation) == ("2024.10", None)
    assert config.model.classes == ("007", "no", "1.10", "null")
    changed = load_config(config, ["model.classes=[007, 7]", "data.source='a #2'", "data.tfds_dir=null"])
    assert (changed.model.classes, changed.data.source, changed.data.tfds_dir) == (("007", "7"), "a #2", None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_hash_that_may_be_part_of_a_path_is_queried(tmp_path, encoding):
    with pytest.raises(UserError, match=r"line 2.*the # after '/data/photos'.*Quote"):
        load(tmp_path, "data:\n  source: /data/photos  #2\n".encode(encoding))
