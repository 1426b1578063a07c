"""From a sampler's name, or a calibrated plan's file, to a `Plan`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from ddpm.config import SampleConfig, load_config
from ddpm.config.schema import GridName
from ddpm.diffusion.schedule import Schedule
from ddpm.errors import UserError, option
from ddpm.io import files
from ddpm.model import DiffusionModel
from ddpm.sampling import plan_files, solvers
from ddpm.sampling.adams import adams
from ddpm.sampling.grids import make_grid, sound_levels
from ddpm.sampling.plan import Plan


class Sampler(NamedTuple):
    solve: Callable[..., Plan]
    grid: GridName
    steps: int | None
    """The default number of calls. None means all T."""
    options: tuple[Any, ...] = ()
    as_in_paper: bool = False
    """Start at T and clip. The other samplers start no higher than `grids.MAX_SIGMA`, and clip only outliers."""
    calls_a_time: int = 1


SAMPLERS = {
    "adams": Sampler(adams, "logistic", 20),
    "ancestral": Sampler(solvers.ancestral, "uniform", None, as_in_paper=True),
    "ddim": Sampler(solvers.ddim, "uniform", 50, as_in_paper=True),
    "dpm2": Sampler(solvers.dpm_solver, "uniform", 20, (2,)),
    "dpm3": Sampler(solvers.dpm_solver, "uniform", 20, (3,)),
    "dpm_sde": Sampler(solvers.dpm_solver, "uniform", 50, (2, True)),
    "unipc": Sampler(solvers.unipc, "uniform", 20, (2,)),
    "unipc3": Sampler(solvers.unipc, "uniform", 20, (3,)),
    "heun": Sampler(solvers.heun, "karras", 39, calls_a_time=2),
}


def make_plan(
    model: DiffusionModel,
    sampler: files.PathLike | None = None,
    steps: int | None = None,
    grid: str | None = None,
    guidance: float | None = None,
    start: int | None = None,
) -> Plan:
    """An option that isn't given comes from the model's config if that names the same sampler, else from `SAMPLERS`.

    With `start`, the plan begins from a noised image at that timestep, or at the highest one that it can handle.
    """
    own = model.config.sample
    name = own.sampler if sampler is None else files.normalise(sampler)
    settings = own.model_dump() if name == own.sampler else {"sampler": name, "clip": own.clip}
    settings |= {key: value for key, value in {"steps": steps, "grid": grid}.items() if value is not None}
    checked = load_config(model.config, {"sample": settings}).sample
    if name in SAMPLERS:
        return dataclasses.replace(_solve(model, checked, start), guidance=checked_guidance(model, guidance))
    if start is not None:
        raise UserError(f"'{name}' was fitted to start from pure noise. Name a sampler, such as adams.")
    plan = plan_files.read(name, model)
    if checked.grid or checked.steps not in (None, len(plan)):
        raise UserError(
            f"'{name}' has its own {len(plan)} steps. Leave out {option.steps} and {option.grid}, or calibrate again."
        )
    if guidance not in (None, plan.guidance):
        raise UserError(
            f"'{name}' was fitted at guidance {plan.guidance:g}. Leave out {option.guidance}, or calibrate again."
        )
    return plan


def checked_guidance(model: DiffusionModel, guidance: float | None) -> float:
    return float(load_config(model.config, {} if guidance is None else {"sample.guidance": guidance}).sample.guidance)


def _solve(model: DiffusionModel, settings: SampleConfig, start: int | None) -> Plan:
    name, schedule, sampler = settings.sampler, model.schedule, SAMPLERS[settings.sampler]
    if start is not None:
        schedule = Schedule(model.config.diffusion, last=max(1, min(start, sound_levels(schedule) - 1)))
    calls = min(settings.steps or sampler.steps or schedule.timesteps, schedule.timesteps)
    times = make_grid(settings.grid or sampler.grid, schedule, -(-calls // sampler.calls_a_time), sampler.as_in_paper)
    if start is not None:
        times[0] = schedule.timesteps - 1
    options = (model.config.diffusion.variance,) if name == "ancestral" else sampler.options
    clip = settings.clip and sampler.as_in_paper and (name == "ddim" or model.clips_mean)
    plan = sampler.solve(schedule, times, *options)
    if name != "adams":  # which integrates from T by itself
        plan = solvers.with_skipped_signal(schedule, plan)
    plan = dataclasses.replace(plan, name=name, clip=clip)
    return plan if sampler.as_in_paper else kept_in_range(model, plan)


def kept_in_range(model: DiffusionModel, plan: Plan) -> Plan:
    return plan.clipping_outliers(model.schedule) if model.config.sample.clip else plan
