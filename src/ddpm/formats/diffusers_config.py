"""diffusers' `UNet2DModel` and scheduler settings in our terms."""

from typing import Any

from ddpm.config import Config, validate
from ddpm.errors import UserError, option
from ddpm.formats.stored import unsupported

# Settings that we have no counterpart for, with the values under which they change nothing.
UNET_FIXED: dict[str, tuple[Any, ...]] = {
    "_class_name": ("UNet2DModel",),
    "act_fn": ("silu", "swish"),
    "add_attention": (True,),
    "center_input_sample": (False,),
    "class_embed_type": (None,),
    "downsample_type": ("conv",),
    "mid_block_scale_factor": (1,),
    "mid_block_type": ("UNetMidBlock2D",),
    "num_class_embeds": (None,),
    "resnet_time_scale_shift": ("default",),
    "time_embedding_type": ("positional",),
    "upsample_type": ("conv",),
}
SCHEDULER_FIXED: dict[str, tuple[Any, ...]] = {
    "clip_sample_range": (1,),
    "thresholding": (False,),
    "trained_betas": (None,),
    "sigma_min": (None,),
    "sigma_max": (None,),
    "timestep_type": ("discrete",),
    "use_flow_sigmas": (False,),
    "use_dynamic_shifting": (False,),
}
# The schedulers whose betas describe the process of Ho et al., which is the one that we sample.
SCHEDULER_CLASSES = [
    f"{name}Scheduler"
    for name in """DDPM DDPMParallel DDIM DDIMParallel PNDM RePaint DEISMultistep DPMSolverMultistep DPMSolverSinglestep
    DPMSolverSDE UniPCMultistep SASolver EulerDiscrete EulerAncestralDiscrete HeunDiscrete LMSDiscrete KDPM2Discrete
    KDPM2AncestralDiscrete""".split()  # noqa: SIM905
]
# Settings that say how diffusers samples or averages a model, and nothing of the model itself.
SCHEDULER_IDLE = """algorithm_type corrector_order disable_corrector dynamic_thresholding_ratio eta euler_at_final
    final_sigmas_type flow_shift interpolation_type lambda_min_clipped lower_order_final noise_sampler_seed
    predict_epsilon predict_x0 predictor_order sample_max_value set_alpha_to_one shift_terminal skip_prk_steps
    solver_order solver_p solver_type steps_offset tau_func tensor_format time_shift_type timestep_spacing
    timestep_values use_beta_sigmas use_exponential_sigmas use_karras_sigmas use_lu_lambdas""".split()  # noqa: SIM905
UNET_IDLE = """decay foreach inv_gamma min_decay num_train_timesteps optimization_step power update_after_step
    use_ema_warmup""".split()  # noqa: SIM905
# What diffusers assumes for a setting that the file leaves out.
UNET_DEFAULTS: dict[str, Any] = {
    "in_channels": 3,
    "out_channels": 3,
    "freq_shift": 0,
    "flip_sin_to_cos": True,
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D"],
    "up_block_types": ["AttnUpBlock2D", "AttnUpBlock2D", "AttnUpBlock2D", "UpBlock2D"],
    "block_out_channels": [224, 448, 672, 896],
    "layers_per_block": 2,
    "downsample_padding": 1,
    "dropout": 0.0,
    "attention_head_dim": 8,
    "norm_num_groups": 32,
    "norm_eps": 1e-5,
    "attn_norm_num_groups": None,
    "time_embedding_dim": None,
    "sample_size": None,
}
SCHEDULER_DEFAULTS: dict[str, Any] = {
    "num_train_timesteps": 1000,
    "beta_start": 1e-4,
    "beta_end": 0.02,
    "beta_schedule": "linear",
    "variance_type": "fixed_small",
    "prediction_type": "epsilon",
    "clip_sample": True,
    "rescale_betas_zero_snr": False,
}
SCHEDULES = {"linear": "linear", "scaled_linear": "quad", "squaredcos_cap_v2": "cosine"}
PREDICTIONS = {"epsilon": "eps", "sample": "xstart", "v_prediction": "v"}
VARIANCES = {
    "fixed_small": "fixedsmall",
    "fixed_small_log": "fixedsmall",
    "fixed_large": "fixedlarge",
    "learned_range": "learned_range",
    None: "fixedsmall",
}
PADDINGS = {0: "same", 1: "symmetric"}
DOWN_BLOCKS = {"DownBlock2D": "UpBlock2D", "AttnDownBlock2D": "AttnUpBlock2D"}


def check_scheduler_class(source: str, name: Any) -> None:
    if name not in SCHEDULER_CLASSES:
        raise unsupported(source, "scheduler", name, "one that has betas, such as DDPMScheduler,")


def _check_known(source: str, settings: dict[str, Any], known: list[str]) -> None:
    for name, value in settings.items():
        if name not in known and not name.startswith("_") and value is not None:
            raise UserError(
                f"Can't load '{source}': its {name} is {str(value)[:80]}, a setting that ddpm doesn't know. "
                "If it has no bearing on what the model computes, remove it from the file."
            )


def to_config(source: str, unet: dict[str, Any], scheduler: dict[str, Any], image_size: Any = None) -> Config:
    """Refuses, by name, any setting under which our model would compute something else."""
    check_scheduler_class(source, scheduler.get("_class_name", SCHEDULER_CLASSES[0]))
    _check_known(source, unet, [*UNET_DEFAULTS, *UNET_FIXED, *UNET_IDLE])
    _check_known(source, scheduler, [*SCHEDULER_DEFAULTS, *SCHEDULER_FIXED, *SCHEDULER_IDLE])
    if scheduler.get("_class_name", "").startswith(("Heun", "KDPM2")):
        scheduler = {"beta_start": 0.00085, "beta_end": 0.012} | scheduler  # these have defaults of their own
    unet, scheduler = UNET_DEFAULTS | unet, SCHEDULER_DEFAULTS | scheduler
    if scheduler.get("predict_epsilon") is False:  # the setting's first name
        scheduler["prediction_type"] = "sample"

    def one_of(setting: str, value: Any, allowed: Any) -> Any:
        if value not in list(allowed):
            raise unsupported(
                source, setting, value if len(str(value)) < 200 else "set", " or ".join(map(repr, allowed))
            )
        return value

    def translated(settings: dict[str, Any], name: str, table: dict[Any, str]) -> str:
        return table[one_of(name, settings[name], table)]

    widths = unet["block_out_channels"]
    for settings, fixed in ((unet, UNET_FIXED), (scheduler, SCHEDULER_FIXED)):
        for name, allowed in fixed.items():
            one_of(name, settings.get(name, allowed[0]), allowed)
    mirrored = [DOWN_BLOCKS[one_of("down_block_types", kind, DOWN_BLOCKS)] for kind in unet["down_block_types"]][::-1]
    one_of("up_block_types", list(unet["up_block_types"]), [mirrored])
    variance = translated(scheduler, "variance_type", VARIANCES)
    learned = variance == "learned_range"
    one_of("out_channels", unet["out_channels"], [unet["in_channels"] * (2 if learned else 1)])
    one_of("freq_shift", unet["freq_shift"], [0, 1])
    one_of("attn_norm_num_groups", unet["attn_norm_num_groups"], [None, unet["norm_num_groups"]])
    one_of("time_embedding_dim", unet["time_embedding_dim"], [None, 4 * widths[0]])
    if unet["norm_num_groups"] is None:
        raise unsupported(source, "norm_num_groups", None, "a number")
    image_size = unet["sample_size"] or image_size
    if image_size is None:
        raise UserError(f"'{source}' has no sample_size. Give {option.image_size}.")

    schedule = translated(scheduler, "beta_schedule", SCHEDULES)
    settings = {
        "data": {"image_size": image_size, "channels": unet["in_channels"]},
        "model": {
            "width": widths[0],
            "multipliers": [width / widths[0] for width in widths],
            "blocks": unet["layers_per_block"],
            "attention_levels": [level for level, kind in enumerate(unet["down_block_types"]) if "Attn" in kind],
            "head_channels": unet["attention_head_dim"],
            "groups": unet["norm_num_groups"],
            "dropout": unet["dropout"],
            "norm_epsilon": unet["norm_eps"],
            "downsample_padding": translated(unet, "downsample_padding", PADDINGS),
            "frequency_shift": int(unet["freq_shift"]),
        },
        "diffusion": {
            "schedule": schedule,
            "timesteps": scheduler["num_train_timesteps"],
            "beta_range": None if schedule == "cosine" else (scheduler["beta_start"], scheduler["beta_end"]),
            "prediction": translated(scheduler, "prediction_type", PREDICTIONS),
            "zero_terminal_snr": scheduler["rescale_betas_zero_snr"],
            "variance": variance,
            "loss": "hybrid" if learned else "mse",
        },
        "sample": {"clip": scheduler["clip_sample"]},
    }
    return validate(Config, settings)
