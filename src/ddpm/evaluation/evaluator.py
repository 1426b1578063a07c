"""The `Evaluator`: scores a model, or a set of images, on the strategy that it is given."""

import hashlib
from typing import Any

import numpy as np

from ddpm.config import Config
from ddpm.config.schema import FEATURE_METRICS
from ddpm.data.decoded import ImageSet
from ddpm.data.writing import grid
from ddpm.errors import UserError
from ddpm.evaluation import memorisation, statistics, tfgan
from ddpm.evaluation.likelihood import Likelihood
from ddpm.evaluation.quality import Quality, load_network
from ddpm.evaluation.references import labels_of
from ddpm.evaluation.report import Report, rate_distortion_plot
from ddpm.io import files
from ddpm.io.resumable import Workspace
from ddpm.io.rows import Rows
from ddpm.model import DiffusionModel
from ddpm.sampling.choosing import make_plan
from ddpm.sampling.executor import stored_samples
from ddpm.sampling.guidance import Steering, choose_labels
from ddpm.sampling.plan import Plan
from ddpm.system import distribute, progress

SAMPLES_SHOWN = 64
FEWEST_IMAGES = 4
FEWEST_FOR_FID = 10_000  # as Heusel et al. 2017 advise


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
        self._validation_in_training = validation_in_training
        self.strategy, self.reference, self.validation = strategy, reference, validation
        self.settings = settings = config.evaluate
        self._references = {name: data for name, data in {"": reference, "_validation": validation}.items() if data}
        self._likelihood: Likelihood | None = None
        self._check_request(config.data.channels)
        self.quality = None
        if set(settings.metrics) & set(FEATURE_METRICS):
            try:
                self.quality = Quality(load_network(settings.features, strategy), strategy, config.sample.batch_size)
            except UserError as error:
                raise NoFeatureNetwork(str(error)) from None
            tfgan.metrics()
            if isinstance(reference, str):
                statistics.read(reference, self.quality.network.name, self.quality.network.width)

    def evaluate(self, model: DiffusionModel, folder: str | None = None, again: bool = False) -> Report:
        """Results that `folder` holds for the same weights and settings stand, unless `again`. New ones go there."""
        settings, report = self.settings, self._blank_report(model)
        restored = folder is not None and not again and report.restore(folder)
        if distribute.from_all_hosts(self.strategy, restored).all():
            progress.say(f"Already measured: {report.path(str(folder))}")
            self._note_leak(report)
            return report
        report.scores, report.notes = {}, []  # another worker may not see what this one restored
        if self._training_images_changed(model):
            report.notes.append("The reference is not what this model was trained on: its images have changed since.")
        with Workspace(self.strategy) as space:
            if report.settings["sampler"]:
                count = report.settings["num"]
                steering = Steering(self._labels_to_draw(model, count))
                samples = stored_samples(space, model, self._plan(model), count, settings.seed, steering)
                self._score_images(space, report, samples, samples.path.name)
            self._score_likelihood(space, report, model)
            self._save(report, folder)
        return report

    def evaluate_images(self, images: ImageSet, count: int, folder: str | None = None) -> Report:
        if needs_model := {"bpd", "loss"} & set(self.settings.metrics):
            raise UserError(f"{min(needs_model)} is a property of a model. Give --ckpt instead of --samples.")
        if count > images.count:
            raise UserError(f"'{images.name}' has {images.count:,} images, not {count:,}. Lower --num.")
        report = Report(self._describe(count) | {"samples": images.name, "samples_digest": images.digest[:16]})
        with Workspace(self.strategy) as space:
            chosen = images.subset(count)
            self._score_images(space, report, chosen, chosen.digest)
            if images.skipped or images.left_out:
                report.notes.append(f"Not all samples were read: {images.summary()}")
            self._save(report, folder)
        return report

    def save_statistics(self, path: str) -> None:
        if self.quality is None or self.reference is None:
            raise UserError("Statistics need --reference and a metric that uses features, such as fid.")
        with Workspace(self.strategy) as space:
            found = self.quality.reference_statistics(space, self.reference)
        if distribute.is_chief(self.strategy):
            statistics.write(path, found, self.quality.network.name)

    def _note_leak(self, report: Report) -> None:
        if self.validation and (count := self._validation_in_training) is not None:
            if count and "validation_in_training" not in report.scores:
                report.notes.append(
                    f"{count:,} of the {self.validation.count:,} validation images are also training images, so the "
                    "scores on them flatter the model."
                )
            report.scores["validation_in_training"] = count

    def _save(self, report: Report, folder: str | None) -> None:
        self._note_leak(report)
        if folder is not None and distribute.is_chief(self.strategy):
            report.save(folder)

    def _blank_report(self, model: DiffusionModel) -> Report:
        """With all but the results."""
        if self.quality is None and "nearest" not in self.settings.metrics:
            described = self._describe(self._likelihood_images().count)
        else:
            plan = self._plan(model)
            count = self.settings.num if self.quality else min(self.settings.num, SAMPLES_SHOWN)
            described = self._describe(count) | {
                "sampler": plan.name,
                "steps": len(plan),
                "plan_digest": plan.digest()[:16],
            }
            if model.config.model.conditional:
                described["guidance"] = plan.guidance
        if model.config.model.conditional:
            sets = [data for data in self._references.values() if isinstance(data, ImageSet)]
            labels = [(data.classes, None if data.labels is None else data.labels.tolist()) for data in sets]
            described["labels_digest"] = hashlib.sha256(repr(labels).encode()).hexdigest()[:16]
        if "loss" in self.settings.metrics or self.validation:  # these put the loss on another scale
            described |= model.config.train.model_dump(mode="json", include={"log_sigma", "min_snr"}, exclude_none=True)
        return Report(
            described
            | {"model": model.origin.name, "weights": model.origin.weights, "arithmetic": model.config.model.precision},
            model.origin.step,
            model.digest()[:16],
        )

    def _training_images_changed(self, model: DiffusionModel) -> bool:
        real, data, digest = self.reference, model.config.data, model.origin.data_digest
        if not (digest and isinstance(real, ImageSet)):
            return False
        return real.name == data.source and real.split in (None, data.split) and not digest.startswith(real.digest)

    def _plan(self, model: DiffusionModel) -> Plan:
        settings = self.settings
        return make_plan(model, settings.sampler, settings.steps, settings.grid, settings.guidance)

    def _labels_to_draw(self, model: DiffusionModel, count: int) -> np.ndarray | None:
        """In the reference's proportions, or else every metric would count the difference against the model."""
        labels = labels_of(self.reference, model)
        if labels is None:
            return choose_labels(model)
        evenly_spaced = np.sort(labels)[((np.arange(count) + 0.5) * len(labels) / count).astype(int)]
        return np.random.RandomState(0).permutation(evenly_spaced)

    def _describe(self, count: int) -> dict[str, Any]:
        network = self.quality and self.quality.network
        described = {
            **dict.fromkeys(("model", "weights", "sampler", "steps")),
            "num": count,
            "seed": self.settings.seed,
            "metrics": list(self.settings.metrics),
            "exact": self.settings.exact if "bpd" in self.settings.metrics else None,
            "features": network and network.name,
            "features_digest": network and network.digest[:16],
        }
        for name, data in (("reference", self.reference), ("validation", self.validation)):
            if isinstance(data, ImageSet):
                described |= {name: data.name, f"{name}_count": data.count, f"{name}_digest": data.digest[:16]}
            else:
                described[name] = data
                if data:
                    described[f"{name}_digest"] = hashlib.sha256(files.read(data)).hexdigest()[:16]
        return described

    def _check_request(self, channels: int) -> None:
        metrics = set(self.settings.metrics)
        if "is" in metrics and self.settings.features == "dinov2":
            raise UserError(
                "IS needs Inception's class scores, which dinov2 doesn't have. Leave it out of the metrics."
            )
        needy = metrics - {"is"} - ({"bpd", "loss"} if self.validation else set())
        if needy and self.reference is None:
            raise UserError(f"{min(needy)} needs real images to compare with. Give --reference.")
        if needy - {"fid"} and isinstance(self.reference, str):
            raise UserError(f"{min(needy - {'fid'})} needs real images, and '{self.reference}' holds only statistics.")
        if metrics & set(FEATURE_METRICS) and channels not in (1, 3):
            raise UserError(f"Feature networks take grey or colour images, not {channels} channels. Use bpd or loss.")
        if metrics & set(FEATURE_METRICS) and self._smallest_set(self.settings.num) < FEWEST_IMAGES:
            raise UserError(f"Comparing features takes at least {FEWEST_IMAGES} generated and real images.")

    def _smallest_set(self, generated: int) -> int:
        return min([generated, *(data.count for data in self._references.values() if isinstance(data, ImageSet))])

    def _score_images(self, space: Workspace, report: Report, images: Rows, identity: str) -> None:
        # A set that is given may be sorted by class, unlike a model's samples.
        shown = images.subset(SAMPLES_SHOWN) if isinstance(images, ImageSet) else images
        first = shown.read(range(min(images.count, SAMPLES_SHOWN)))
        report.pictures["samples"] = grid(first)
        if self.quality:
            generated = self.quality.embed(space, "samples", images, identity)
            report.scores |= self.quality.score(space, self.settings.metrics, generated, self._references)
            fewest = self._smallest_set(images.count)
            if "fid" in self.settings.metrics and fewest < FEWEST_FOR_FID:
                report.notes.append(
                    f"FID from {fewest:,} images is biased upward. Compare it only with FID from as many, or use KID."
                )
        if "nearest" in self.settings.metrics and isinstance(self.reference, ImageSet):
            report.pictures["memorisation"], distances = memorisation.nearest(first, self.reference)
            report.scores |= {"nearest": float(distances.mean()), "nearest_min": float(distances.min())}

    def _likelihood_images(self) -> ImageSet:
        images = self.validation or self.reference
        assert isinstance(images, ImageSet)
        return images.subset(self.settings.num)

    def _score_likelihood(self, space: Workspace, report: Report, model: DiffusionModel) -> None:
        metrics, seed = self.settings.metrics, self.settings.seed
        if not ({"bpd", "loss"} & set(metrics) or self.validation):
            return
        if self._likelihood is None or self._likelihood.model is not model:
            self._likelihood = Likelihood(model)
        images = self._likelihood_images()
        labels = labels_of(images, model)
        report.scores["likelihood_images"] = (
            f"{images.count} of the {'validation' if self.validation else 'reference'} set"
        )
        if labels is None:
            model.check_knows_no_label(f"Give images with its classes' labels, not {images.name}")
        else:
            report.scores["likelihood_images"] += ", given their labels"
        if "loss" in metrics or self.validation:
            report.scores |= self._likelihood.loss(space, images, seed, labels)
        if "bpd" in metrics:
            report.scores |= self._likelihood.bits_per_dim(space, images, seed, self.settings.exact, labels)
            report.pictures["rate_distortion"] = rate_distortion_plot(report.scores["bpd_by_timestep"])
