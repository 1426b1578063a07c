"""Every setting, with its type, range and meaning. The defaults are the paper's CIFAR-10 run."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from ddpm.errors import suggestion

MAX_TIMESTEPS = 100_000
MAX_SAMPLES = 10_000_000
MAX_IMAGE_SIDE = 8192


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _whole(value: Any) -> Any:
    """YAML reads `8e5` as text."""
    return float(value) if isinstance(value, str) and value[:1].isdigit() and "e" in value.lower() else value


def _names(value: Any) -> Any:
    return [name.strip().lower() for name in value.split(",")] if isinstance(value, str) else value


def _sampler(name: str) -> str:
    if name not in SAMPLER_NAMES and not name.lower().endswith(".json"):
        raise ValueError(f"should be a sampler's name or a .json plan. {suggestion(name, SAMPLER_NAMES)}")
    return name


def _pair(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


def _range(value: Any) -> Any:
    several = isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple)
    try:
        pairs = tuple((float(low), float(high)) for low, high in (value if several else [value]))
    except (TypeError, ValueError):
        raise ValueError("should be [low, high], or a list of those with one for each channel") from None
    if not all(-math.inf < low <= high < math.inf for low, high in pairs) or all(low == high for low, high in pairs):
        raise ValueError("should rise from its first value to its second")
    return pairs if several else pairs[0]


Number = Annotated[float, BeforeValidator(_not_boolean), Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Natural = Annotated[int, BeforeValidator(_not_boolean), BeforeValidator(_whole), Field(ge=0, lt=2**31)]
Count = Annotated[Natural, Field(ge=1)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Beta = Annotated[Number, Field(gt=0, lt=1)]
Guidance = Annotated[Number, Field(ge=0, le=100)]
Side = Annotated[Count, Field(le=MAX_IMAGE_SIDE)]
ImageSize = Annotated[tuple[Side, Side], BeforeValidator(_pair)]

Range = Annotated[tuple[float, float] | tuple[tuple[float, float], ...], BeforeValidator(_range)]
ValueType = Literal["uint8", "uint16", "int16", "float32"]
ScheduleName = Literal["linear", "quad", "warmup10", "warmup50", "const", "jsd", "cosine"]
Prediction = Literal["eps", "xstart", "xprev", "v"]
Variance = Literal["fixedlarge", "fixedsmall", "learned", "learned_range"]
SAMPLER_NAMES = ("adams", "ancestral", "ddim", "dpm2", "dpm3", "dpm_sde", "unipc", "unipc3", "heun")
SamplerName = Annotated[str, AfterValidator(_sampler)]
GridName = Literal["uniform", "logsnr", "karras", "logistic"]
Metric = Literal["fid", "is", "kid", "precision", "recall", "bpd", "loss", "nearest"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True)


class DataConfig(Section):
    source: str | None = None
    """The images to train on: a path, or a tensorflow-datasets name."""
    split: str = "train"
    """The split to train on, if the source has splits. `all` reads a folder whole, whatever its parts are called."""
    validation: str | None = None
    """Held-out images, for evaluation. Unset: `source`, if `validation_split` is set."""
    validation_split: str | None = None
    """The held-out split. Unset: `test`, if `validation` is set."""
    tfds_dir: str | None = None
    """The tensorflow-datasets data folder. Unset: `$TFDS_DATA_DIR`, or `~/tensorflow_datasets`."""
    image_size: ImageSize = (32, 32)
    """One side, or `[height, width]`. Images are resized and centre-cropped to it."""
    crop: bool = False
    """Don't resize: train on fresh random [patches](data.md#patches) of `image_size`, at the images' own resolution."""
    channels: Annotated[Count, Field(le=1024)] | None = None
    """1 for grey, 3 for colour, 4 to learn transparency too, or as many as the images have. Unset: the data's."""
    dtype: ValueType | None = None
    """The [type](data.md#values) of images and results: `uint8`, `uint16`, `int16` or `float32`. Unset: the data's."""
    range: Range | None = None
    """The values that become -1 and 1, as `[low, high]` or one such for each channel. Unset: the data's."""
    levels: tuple[Number, ...] | None = None
    """The values of a mask or label map, or `[]` if the images are none. Unset: found from the data."""
    colour_profiles: bool = True
    """Convert pictures that have a colour profile to sRGB. Turn it off where the stored numbers are measurements."""
    plain_pictures: bool = False
    """Read one 8-bit picture from each file, and labels only from folders. Runs from before format 3 have it on."""
    stream: bool | None = None
    """Read shards [where they lie](data.md#large-sets), not from the cache. Unset: if they wouldn't fit in it."""
    flip: bool = True
    """Mirror half of the training images left to right."""
    flip_vertical: bool = False
    """Turn half of them upside down, for data with no up."""
    quarter_turns: bool = False
    """Turn each by 0, 90, 180 or 270 degrees. The images must be square."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.image_size, self.channels or 3)

    @property
    def settled(self) -> "DataConfig":
        """Training fills in what the data decides. A model from elsewhere is taken to be for 8-bit pictures."""
        usual = {"channels": self.shape[2], "dtype": self.dtype or "uint8", "levels": self.levels or ()}
        return self.model_copy(update=usual)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.quarter_turns and self.image_size[0] != self.image_size[1]:
            raise ValueError("data.quarter_turns needs a square data.image_size; use data.flip_vertical instead")
        if self.levels and (self.range or len(self.levels) < 2 or sorted(set(self.levels)) != list(self.levels)):
            raise ValueError("data.levels should be two or more rising values, and can't go with data.range")
        if self.range and self.channels and isinstance(self.range[0], tuple) and len(self.range) != self.channels:
            raise ValueError(f"data.range has {len(self.range)} pairs for {self.channels} channels; give one for each")
        return self


class ModelConfig(Section):
    network: str = "unet"
    """`unet`, or the registered name of [your own network](extending.md), which ignores the UNet's settings below."""
    arguments: dict[str, JsonValue] = {}
    """The keyword arguments that your own network is built with."""
    width: Annotated[Count, Field(ge=4, le=8192)] = 128
    """Channels after the first convolution."""
    multipliers: Annotated[tuple[Positive, ...], Field(min_length=1, max_length=12)] = (1, 2, 2, 2)
    """Each level's channels as a multiple of `width`. Each level halves the resolution."""
    blocks: Annotated[Count, Field(le=64)] = 2
    """Residual blocks a level going down; there is one more going up."""
    attention_levels: tuple[Natural, ...] = (1,)
    """The levels with self-attention, from 0 at full resolution. The middle always has it."""
    head_channels: Count | None = None
    """Channels in each attention head. Unset: one head."""
    groups: Count | None = None
    """GroupNorm groups. Unset: as many as fit, up to 32, with at least four channels in each."""
    dropout: Fraction = 0.1
    """Dropout rate inside the residual blocks."""
    block_size: Count = 1
    """Fold squares of this many pixels a side into channels around the network, to save memory and time."""
    conditional: bool = False
    """Learn the images' classes, so that samples can be asked for by label."""
    classes: tuple[str, ...] = ()
    """A conditional model's class names, in the order of their numbers. Unset: the data's."""
    norm_epsilon: Positive = 1e-6
    """Added to GroupNorm's variance."""
    downsample_padding: Literal["same", "symmetric"] = "same"
    """`same` is TensorFlow's rule, as in the paper; `symmetric` is diffusers' default."""
    frequency_shift: Literal[0, 1] = 1
    """The time embedding's frequencies are 10000^(-i / (half - shift)). diffusers defaults to 0."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """Of convolutions and matrix products. Weights, normalisation, the loss and sampling stay float32."""
    recompute: bool = False
    """Recompute each block's activations in the backward pass: less memory, about a third more time."""

    def __hash__(self) -> int:
        return hash((self.network, self.width))  # `arguments` has no hash

    @property
    def level_widths(self) -> list[int]:
        return [round(self.width * multiplier) for multiplier in self.multipliers]

    @property
    def norm_groups(self) -> int:
        # A group of one channel would subtract the time embedding that was just added to it.
        widths = [self.width, *self.level_widths]
        fitting = (n for n in range(32, 0, -1) if math.gcd(*widths) % n == 0 and 4 * n <= min(widths))
        return self.groups or next(fitting, 1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.classes and not self.conditional:
            raise ValueError(
                "model.classes is only for a conditional model; set model.conditional=true or model.classes=[]"
            )
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("model.classes holds a name twice; give each class its own")
        widths = self.level_widths
        if min(widths) < 1:
            raise ValueError("model.multipliers leave a level with no channels; raise them or model.width")
        if any(level >= len(widths) for level in self.attention_levels):
            raise ValueError(
                f"model.attention_levels is {list(self.attention_levels)}, but model.multipliers gives levels 0 to "
                f"{len(widths) - 1}; list level numbers, not resolutions"
            )
        if any(width % self.norm_groups for width in [self.width, *widths]):
            raise ValueError(f"model.groups ({self.groups}) must divide model.width and every level's width {widths}")
        attended = [widths[level] for level in (*self.attention_levels, -1)]
        if self.head_channels and any(width % self.head_channels for width in attended):
            raise ValueError(f"model.head_channels ({self.head_channels}) must divide the attention widths {attended}")
        return self


class DiffusionConfig(Section):
    schedule: ScheduleName = "linear"
    """How the noise grows."""
    timesteps: Annotated[Count, Field(ge=2, le=MAX_TIMESTEPS)] = 1000
    """T, the number of noise levels."""
    beta_range: tuple[Beta, Beta] | None = None
    """The first and last beta, used as given. Unset: the paper's `[1e-4, 0.02]` curve, resampled to T levels."""
    zero_terminal_snr: bool = False
    """Shift and scale the schedule's signal so that none is left at T (Lin et al. 2024)."""
    prediction: Prediction = "eps"
    """What the network outputs: the noise, the image, the previous step's mean, or the velocity."""
    variance: Variance = "fixedlarge"
    """The reverse step's variance: beta, the posterior's, or learned, as its log or as a place between those two."""
    loss: Literal["mse", "kl", "hybrid"] = "mse"
    """Squared error on the prediction, the variational bound, or one for the mean and the other for the variance."""

    @property
    def learns_variance(self) -> bool:
        return self.variance.startswith("learned")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.beta_range and self.schedule in ("jsd", "cosine"):
            raise ValueError(f"diffusion.beta_range has no effect on the {self.schedule} schedule; remove it")
        if self.learns_variance and self.loss == "mse":
            raise ValueError(
                "diffusion.loss 'mse' never trains a learned diffusion.variance; set it to 'hybrid' or 'kl'"
            )
        if self.loss == "hybrid" and not self.learns_variance:
            raise ValueError("diffusion.loss 'hybrid' trains the variance; set diffusion.variance to 'learned_range'")
        if self.zero_terminal_snr and self.prediction == "eps":
            raise ValueError(
                "with diffusion.zero_terminal_snr the noise says nothing of the image; predict 'v' instead"
            )
        return self


class TrainConfig(Section):
    steps: Count = 800_000
    """Training stops at this step. Raise it to extend a run."""
    fine_tune: bool = False
    """These settings are for a trained model, so a run without `--init_from` is refused."""
    loss: str | None = None
    """The registered name of [your own loss](extending.md). Unset: `diffusion.loss`."""
    batch_size: Annotated[Count, Field(le=2**20)] = 128
    """Images a step, over all replicas together."""
    microbatch_size: Count | None = None
    """The most images a replica takes at once; gradients are accumulated. Unset: all, or on a CPU what fits."""
    log_sigma: tuple[Number, Positive] | None = None
    """Draw log(noise / signal) from a normal distribution with this `[mean, deviation]`. Unset: t is uniform."""
    min_snr: Positive | None = None
    """Weight each squared error as Min-SNR does, with this gamma (5 is usual). Unset: all count alike."""
    label_dropout: Fraction = 0.1
    """The share of images that a conditional model sees without their label. Guidance needs some."""
    optimizer: Literal["adam", "rmsprop", "muon"] = "adam"
    """Adam (0.9, 0.999), RMSProp (decay 0.95, momentum 0.9), both with epsilon 1e-8, or Muon and Adam together."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0
    """Kernels shrink each step by this times the rate. With `adam` that is AdamW."""
    learning_rate: Positive = 2e-4
    """The rate after warm-up."""
    warmup_steps: Natural = 5000
    """The rate rises linearly from zero over this many steps."""
    learning_rate_decay: Literal["none", "linear", "cosine"] = "none"
    """How the rate then falls, to zero at `steps`."""
    clip_norm: Positive = 1.0
    """The largest norm of the whole batch's gradient."""
    ema_decay: Fraction = 0.9999
    """The moving average's decay at step n is the smaller of this and (1 + n) / (10 + n)."""
    summary_every: Count = 100
    """Steps between scalars, which go to TensorBoard, `scalars.csv` and any callbacks."""
    sample_every: Natural = 10_000
    """Steps between sample grids; there is also one at the end. 0 draws none."""
    sample_count: Annotated[Count, Field(le=1024)] = 16
    """Images in each grid."""
    checkpoint_secs: Annotated[Number, Field(ge=0)] = 600
    """Seconds between checkpoints; there is also one at the end. At 0, training waits for each before the next."""
    keep_checkpoints: Annotated[Count, Field(ge=2)] = 3
    """How many of the newest checkpoints stay. One that ended a run always stays."""
    keep_snapshots: Natural = 12
    """How many sets of averaged weights stay, from ever wider steps: two each time the step count doubles."""


class SampleConfig(Section):
    sampler: SamplerName = "adams"
    """This model's sampler, unless a command names another: a name, or a calibrated plan's file."""
    steps: Count | None = None
    """Network calls for that sampler. Unset: the sampler's own number."""
    grid: GridName | None = None
    """Which timesteps it visits. Unset: the sampler's own grid."""
    guidance: Guidance = 1
    """Classifier-free guidance: 0 ignores the label, 1 is the model as trained, and more follows the label harder."""
    clip: bool = True
    """Clip predicted images to [-1, 1] along the way: all for `ancestral` and `ddim`, and outliers for the others."""
    batch_size: Annotated[Count, Field(le=4096)] | None = None
    """The most images a replica takes at once in sampling and evaluation. Unset: what suits the device."""


class EvaluateConfig(Section):
    every: Natural = 0
    """Steps between evaluations during training; there is also one at the end. 0 makes none."""
    metrics: Annotated[tuple[Metric, ...], BeforeValidator(_names), Field(min_length=1)] = ("fid", "is")
    """What to measure. The first decides which checkpoint is kept as the best."""
    features: str = "inception"
    """`inception`, `dinov2`, or the Inception graph's file."""
    num: Annotated[Count, Field(le=MAX_SAMPLES)] = 10_000
    """Samples to score, and the most real images for `bpd` and `loss`."""
    sampler: SamplerName | None = None
    """Unset: `sample.sampler`."""
    steps: Count | None = None
    """Network calls a sample. Unset: the sampler's own."""
    grid: GridName | None = None
    """Unset: the sampler's own."""
    guidance: Guidance | None = None
    """Unset: `sample.guidance`."""
    seed: Natural = 0
    """Every evaluation uses the same noise, so that differences come from the model."""
    exact: bool = False
    """Sum the bound over all T timesteps, instead of estimating it from a few."""


class Config(Section):
    seed: Natural = 0
    """Decides the initial weights, the data order, the noise and dropout."""
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    diffusion: DiffusionConfig = DiffusionConfig()
    train: TrainConfig = TrainConfig()
    sample: SampleConfig = SampleConfig()
    evaluate: EvaluateConfig = EvaluateConfig()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if any(side % self.model.block_size for side in self.data.image_size):
            raise ValueError(
                f"model.block_size ({self.model.block_size}) must divide data.image_size {list(self.data.image_size)}"
            )
        if {self.sample.guidance, self.evaluate.guidance} - {1, None}:
            if not self.model.conditional:
                raise ValueError("guidance needs a model with classes; leave it at 1, or train with model.conditional")
            if not self.train.label_dropout:
                raise ValueError("guidance needs a model trained with train.label_dropout above 0; leave it at 1")
        if self.train.min_snr and self.diffusion.loss == "kl":
            raise ValueError("train.min_snr weights the squared error, which diffusion.loss 'kl' lacks; remove it")
        for name, steps in (("sample", self.sample.steps), ("evaluate", self.evaluate.steps)):
            if (steps or 0) > self.diffusion.timesteps:
                raise ValueError(
                    f"{name}.steps ({steps}) can't exceed diffusion.timesteps ({self.diffusion.timesteps})"
                )
        return self
