"""The `Evaluator`: scores a model, or a set of images, on the strategy that it is given."""

import functools
import hashlib
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ddpm.config import Config
from ddpm.config.reading import flatten
from ddpm.data.codec import codec_for
from ddpm.data.image_set import ImageSet
from ddpm.data.writing import grid
from ddpm.errors import UserError, option
from ddpm.evaluation import statistics, tfgan
from ddpm.evaluation.embedding import Embedder, load_network
from ddpm.evaluation.likelihood import Likelihood
from ddpm.evaluation.metrics import METRICS, Evidence, Needs
from ddpm.evaluation.references import conditions_of
from ddpm.evaluation.report import Report
from ddpm.io import files
from ddpm.io.resumable import Workspace
from ddpm.io.rows import Rows
from ddpm.model import DiffusionModel
from ddpm.sampling.choosing import make_plan
from ddpm.sampling.executor import Job, stored_samples
from ddpm.sampling.requests import conditions_for
from ddpm.system import distribute, progress

SAMPLES_SHOWN = 64
FEWEST_IMAGES = 4


class NoFeatureNetwork(UserError):
    pass


class Evaluator:
    """Checks the request and loads the feature network when made, so that nothing fails hours in."""

    def __init__(
        self,
        strategy: distribute.Strategy,
        config: Config,
        reference: ImageSet | str | None,
        validation: ImageSet | None = None,
        validation_in_training: int | None = None,
    ) -> None:
        self.strategy, self.config, self.settings = strategy, config, config.evaluate
        self.reference, self.validation, self._validation_in_training = reference, validation, validation_in_training
        self._references = {name: data for name, data in {"": reference, "_validation": validation}.items() if data}
        self._sets = [data for data in self._references.values() if isinstance(data, ImageSet)]
        self._likelihood: Likelihood | None = None
        self.codec = codec_for(config.data)
        self._check_request()
        self.embedder = None
        if self._needing(Needs.FEATURES):
            try:
                self.embedder = Embedder(
                    load_network(self.settings.features, strategy), strategy, self.codec, config.sample.batch_size
                )
            except UserError as error:
                raise NoFeatureNetwork(*error.args) from None
            tfgan.metrics()
            if isinstance(reference, str):
                statistics.read(reference, self.embedder.network.name, self.embedder.network.width)

    def evaluate(
        self, model: DiffusionModel, folder: str | None = None, again: bool = False, writer: Callable = operator.call
    ) -> Report:
        """Results that `folder` holds for the same weights and settings stand, unless `again`.

        New ones go there, by a function that `writer` calls now or later.
        """
        names = {*self.settings.metrics, *(["loss"] if self.validation else [])}
        job = self._job(model) if self._needing(Needs.SAMPLES) else None
        report = self._blank_report(model, names, job)
        restored = folder is not None and not again and report.restore(folder)
        if distribute.from_all_hosts(self.strategy, restored).all():
            progress.say(f"Already measured: {report.path(str(folder))}")
            self._note_leak(report)
            return report
        report.scores, report.notes = {}, []  # another worker may not see what this one restored
        if self._training_images_changed(model):
            report.notes.append("The reference is not what this model was trained on: its images have changed since.")
        with Workspace(self.strategy) as space:
            evidence = Evidence(space, report, self.settings, self._references, self.codec)
            if any(Needs.MODEL in METRICS[name].needs for name in names):
                self._add_model(evidence, model)
            if job:
                samples = stored_samples(space, model, job)
                self._add_samples(evidence, samples, samples.path.name)
            return self._measure(evidence, names, folder, writer)

    def evaluate_images(self, images: ImageSet, count: int, folder: str | None = None) -> Report:
        if needy := self._needing(Needs.MODEL):
            raise UserError(f"{needy[0]} is a property of a model. Give {option.model} instead of {option.samples}.")
        if count > images.count:
            raise UserError(f"'{images.name}' has {images.count:,} images, not {count:,}. Lower {option.num}.")
        report = Report(self._describe(count) | {"samples": images.name, "samples_digest": images.digest[:16]})
        if images.skipped or images.left_out:
            report.notes.append(f"Not all samples were read: {images.summary()}")
        with Workspace(self.strategy) as space:
            evidence, chosen = (
                Evidence(space, report, self.settings, self._references, self.codec),
                images.subset(count),
            )
            self._add_samples(evidence, chosen, chosen.digest)
            return self._measure(evidence, set(self.settings.metrics), folder, operator.call)

    def save_statistics(self, path: str) -> None:
        if self.embedder is None or self.reference is None:
            raise UserError(f"Statistics need {option.reference} and a metric that uses features, such as fid.")
        with Workspace(self.strategy) as space:
            found = self.embedder.reference_statistics(space, self.reference)
        if distribute.is_chief(self.strategy):
            statistics.write(path, found, self.embedder.network.name)

    def _note_leak(self, report: Report) -> None:
        if self.validation and (count := self._validation_in_training) is not None:
            if count and "validation_in_training" not in report.scores:
                report.notes.append(
                    f"{count:,} of the {self.validation.count:,} validation images are also training images, so the "
                    "scores on them flatter the model."
                )
            report.scores["validation_in_training"] = count

    def _needing(self, need: Needs) -> list[str]:
        return sorted(name for name in self.settings.metrics if need in METRICS[name].needs)

    def _measure(self, evidence: Evidence, names: set[str], folder: str | None, writer: Callable) -> Report:
        for metric in (metric for name, metric in METRICS.items() if name in names):
            evidence.report.scores.update(metric.measure(evidence))
        self._note_leak(evidence.report)
        if folder is not None and distribute.is_chief(self.strategy):
            writer(functools.partial(evidence.report.save, folder))
        return evidence.report

    def _blank_report(self, model: DiffusionModel, names: set[str], job: Job | None) -> Report:
        """It says what is to be measured, and how, but has no results yet."""
        described = self._describe(job.num if job else self._sets[-1].subset(self.settings.num).count)
        if job:
            described |= {"sampler": job.plan.name, "steps": len(job.plan), "plan_digest": job.plan.digest()[:16]}
        if model.config.model.conditional:
            described |= {"guidance": job.plan.guidance} if job else {}
            labels = [(data.classes, None if data.labels is None else data.labels.tolist()) for data in self._sets]
            described["labels_digest"] = hashlib.sha256(repr(labels).encode()).hexdigest()[:16]
        settings = flatten(self.config.model_dump(mode="json", exclude_none=True))
        for key in (key for name, metric in METRICS.items() if name in names for key in metric.depends_on):
            described |= {key.partition(".")[2]: settings[key]} if key in settings else {}
        described |= {
            "model": model.origin.name,
            "weights": model.origin.weights,
            "arithmetic": model.config.model.precision,
        }
        return Report(described, model.origin.step, model.digest()[:16])

    def _training_images_changed(self, model: DiffusionModel) -> bool:
        real, data, digest = self.reference, model.config.data, model.origin.data_digest
        if not (digest and isinstance(real, ImageSet)):
            return False
        return real.name == data.source and real.split in (None, data.split) and not digest.startswith(real.digest)

    def _job(self, model: DiffusionModel) -> Job:
        """Classes are drawn in the reference's proportions, as any difference would count against the model."""
        settings = self.settings
        count = settings.num if self.embedder else min(settings.num, SAMPLES_SHOWN)
        conditions = conditions_for(model)
        for name, values in conditions_of(self.reference, model).items():
            evenly_spaced = np.sort(values)[((np.arange(count) + 0.5) * len(values) / count).astype(int)]
            conditions = {**conditions, name: np.random.RandomState(0).permutation(evenly_spaced)}
        plan = make_plan(model, settings.sampler, settings.steps, settings.grid, settings.guidance)
        return Job(plan, count, settings.seed, conditions)

    def _describe(self, count: int) -> dict[str, Any]:
        network = self.embedder and self.embedder.network
        described = {
            **dict.fromkeys(("model", "weights", "sampler", "steps")),
            "num": count,
            "seed": self.settings.seed,
            "metrics": list(self.settings.metrics),
            "exact": None,
            "features": network and network.name,
            "features_digest": network and network.digest[:16],
        }
        if not self.codec.values.are_pictures:
            described["values"] = str(self.codec.values)
        if distribute.device_kind(self.strategy) != "CPU":
            described["products"] = distribute.best_products(self.strategy)
        for name, data in (("reference", self.reference), ("validation", self.validation)):
            if isinstance(data, ImageSet):
                described |= {name: data.name, f"{name}_count": data.count, f"{name}_digest": data.digest[:16]}
            else:
                described[name] = data
                if data:
                    described[f"{name}_digest"] = hashlib.sha256(files.read(data)).hexdigest()[:16]
        return described

    def _check_request(self) -> None:
        if (needy := self._needing(Needs.LOGITS)) and self.settings.features == "dinov2":
            raise UserError(
                f"{needy[0].upper()} needs Inception's class scores, which dinov2 lacks. Leave it out of the metrics."
            )
        if (needy := self._needing(Needs.PICTURES)) and not self.codec.values.are_pictures:
            raise UserError(f"{needy[0]} is defined for 8-bit pictures, and these are {self.codec.values}. Use loss.")
        on_validation = self._needing(Needs.MODEL) if self.validation else []
        for name in (name for name in self._needing(Needs.REFERENCE) if name not in on_validation):
            if self.reference is None:
                raise UserError(f"{name} needs real images to compare with. Give {option.reference}.")
            if isinstance(self.reference, str) and Needs.REAL_IMAGES in METRICS[name].needs:
                raise UserError(f"{name} needs real images, and '{self.reference}' holds only statistics.")
        if self._needing(Needs.FEATURES):
            if (channels := self.config.data.shape[2]) not in (1, 3):
                raise UserError(
                    f"Feature networks take grey or colour images, not {channels} channels. Use bpd or loss."
                )
            if min([self.settings.num, *(data.count for data in self._sets)]) < FEWEST_IMAGES:
                raise UserError(f"Comparing features takes at least {FEWEST_IMAGES} generated and real images.")

    def _add_samples(self, evidence: Evidence, images: Rows, identity: str) -> None:
        # A set that is given may be sorted by class, unlike a model's samples.
        shown = images.subset(SAMPLES_SHOWN) if isinstance(images, ImageSet) else images
        evidence.shown = evidence.view(shown.read(range(min(images.count, SAMPLES_SHOWN))))
        evidence.report.pictures["samples"] = grid(evidence.shown)
        if not self.codec.values.are_pictures:
            evidence.report.notes.append(f"The {self.codec.values} were scaled to 8-bit pictures to be compared.")
        if self.embedder:
            evidence.embedder = self.embedder
            evidence.generated = self.embedder.embed(evidence.space, "samples", images, identity)

    def _add_model(self, evidence: Evidence, model: DiffusionModel) -> None:
        if self._likelihood is None or self._likelihood.model is not model:
            self._likelihood = Likelihood(model)
        images = self._sets[-1].subset(self.settings.num)  # the validation set, if there is one
        conditions = conditions_of(images, model)
        if not conditions:
            model.check_knows_no_label(f"Give images with its classes' labels, not {images.name}")
        evidence.likelihood, evidence.held_out = self._likelihood, (images, conditions)
        which = f"{images.count} of the {'validation' if self.validation else 'reference'} set"
        evidence.report.scores["likelihood_images"] = which + ", given their labels" * bool(conditions)
