"""The training loop. Running it again, on any number of ranks, resumes it."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import pyshard
from pyshard.data import RecordDataset
from pyshard.trainer import starting
from pyshard.trainer.augmentation import augmented
from pyshard.trainer.batches import endless_batches, fingerprint
from pyshard.trainer.model import Model
from pyshard.trainer.monitor import Monitor
from pyshard.trainer.ranks import Ranks
from pyshard.trainer.recipe import Recipe, Schedule, TrainingError
from pyshard.trainer.validation import PairSet


@dataclass(frozen=True, kw_only=True)
class Paths:
    data: Sequence[str]
    output: str
    pairs: Sequence[str] = ()
    init: str | None = None
    resume: str | None = None
    log_dir: str | None = None

    def in_output(self, name: str) -> str:
        return f"{self.output.rstrip('/')}/{name}"

    @property
    def events(self) -> str:
        """The folder for TensorBoard, which appends to its files and so needs a local one."""
        if self.log_dir is not None:
            return self.log_dir
        return "tensorboard" if "://" in self.output else self.in_output("tensorboard")


class Trainer:
    """Building a trainer checks the data, the recipe and the pairs. `run` checks the output."""

    def __init__(
        self, recipe: Recipe, paths: Paths, ranks: Ranks, say: Callable[[str], object]
    ) -> None:
        self.recipe, self.paths, self.ranks = recipe, paths, ranks
        self.say = say if ranks.rank == 0 else lambda _: None
        if recipe.batch_size < 2 * ranks.size:
            raise TrainingError(
                f"batch_size counts the images of all {ranks.size} ranks, and BatchNorm needs at "
                f"least 2 on each, but it is {recipe.batch_size}."
            )
        pyshard.seed_all(recipe.seed + ranks.rank)
        self.records = RecordDataset(list(paths.data))
        self.data = fingerprint(self.records)
        self._require_same_data()
        self.sampler = pyshard.ElasticBatchSampler(
            len(self.records), recipe.step_size, seed=recipe.seed, prefetches_across_epochs=False
        )
        self.schedule = Schedule(recipe, len(self.sampler))
        self.model = Model(recipe, self.records.num_classes, ranks)
        self.pairs = [PairSet(path, self.model.input, ranks) for path in paths.pairs]
        self.step = 0
        # The best mean accuracy so far, with the checksums of the files that it is for.
        self.best: dict[str, Any] = {"pairs": [], "accuracy": 0.0}
        self.bad_records: set[int] = set()

    def _require_same_data(self) -> None:
        if len(found := set(self.ranks.gather(self.data))) > 1:
            raise TrainingError(
                f"The ranks' data differ: {'; '.join(sorted(found))}. Give every node the same "
                "whole set."
            )
        if self.records.num_classes < 2:
            raise TrainingError("The data has only one class, so there is nothing to tell apart.")

    def _objects(self) -> dict[str, Any]:
        return self.model.weights | {"optimizer": self.model.optimizer, "sampler": self.sampler}

    def _values(self) -> dict[str, Any]:
        return {
            "global_step": self.step,
            "epoch": self.sampler.epoch,
            starting.RECIPE: asdict(self.recipe),
            "loss_scale": self.model.scaler.state_dict(),
            "data": self.data,
            "best": self.best,
            "bad_records": sorted(self.bad_records),
        }

    def _start(self, checkpointer: pyshard.Checkpointer) -> None:
        paths = self.paths
        problem = "The run in the output folder cannot be resumed"
        with starting.explained(problem, "For another run, name a new output folder"):
            saved = checkpointer.load(self._objects())
        if saved is not None:
            self._restore(saved)
        elif paths.resume is not None:
            self.step = starting.take_over(paths.resume, self.model, self.sampler, self.recipe)
            if self.step >= self.schedule.total:
                raise TrainingError(
                    f"The run to resume is at step {self.step:,}, and the recipe ends at "
                    f"{self.schedule.total:,}. Give it more steps or epochs, or use --init."
                )
            self.say(f"Took over the run at step {self.step}.")
        elif paths.init is not None:
            self.say(starting.initialise(paths.init, self.model))
        self.model.distribute(self.ranks)

    def _restore(self, saved: dict[str, Any]) -> None:
        changes, output = starting.describe_changes(saved, self.recipe), self.paths.output
        if saved.get("data", self.data) != self.data:
            raise TrainingError(
                f"The run in the output folder has other data: {saved['data']}, and not "
                f"{self.data}. Pass the same --data, in the same order. If the classes are the "
                "same people, go on in a new folder with --resume."
            )
        if not self.pairs and pyshard.find_checkpoint(output, best=True).endswith("/best"):
            raise TrainingError(
                "The run keeps its best step, which `evaluate` and `export` use, and only --pairs "
                "can tell if a later step is better. Pass --pairs, or move the folder `best` away."
            )
        self.step, self.bad_records = saved["global_step"], set(saved.get("bad_records", ()))
        if saved.get("loss_scale"):
            self.model.scaler.load_state_dict(saved["loss_scale"])
        self.best = saved.get("best", self.best)
        self.say(f"Resumed at step {self.step}, with world size {self.ranks.size}.")
        for change in changes:
            self.say(f"In the recipe, {change}.")

    def _admit(self, own_bad_records: dict[int, str]) -> str | None:
        """Log all ranks' new bad records. Return the first one's error if they are too many."""
        if not self.ranks.any(not own_bad_records.keys() <= self.bad_records):
            return None
        found = {k: v for each in self.ranks.gather(own_bad_records) for k, v in each.items()}
        for index in sorted(found.keys() - self.bad_records):
            if len(self.bad_records) >= self.recipe.max_bad_records:
                return str(found[index])
            self.bad_records.add(index)
            self.say(f"Another image takes the place of index {index}. {found[index]}")
        return None

    def _require_finite(self) -> None:
        """Stop before a ruined model takes the place of sound checkpoints."""
        if self.ranks.any(self.model.has_diverged()):
            raise TrainingError(
                f"By step {self.step}, a loss or a weight was not finite, so that step is not "
                "saved. Run the command again with a lower lr, a longer warm-up or a wider "
                "precision, and it resumes from the last saved step."
            )

    def _validate(self, monitor: Monitor) -> bool:
        """Score the pairs, and keep the weights if they are the best so far."""
        scores = {each.name: each.accuracy(self.model.backbone) for each in self.pairs}
        monitor.record(self.step, {f"pairs/{name}": score for name, score in scores.items()})
        files, mean = sorted(each.checksum for each in self.pairs), fmean(scores.values())
        is_best: bool = files != self.best["pairs"] or mean >= self.best["accuracy"]
        described = ", ".join(f"{score:.2%} on {name}" for name, score in scores.items())
        self.say(f"step {self.step}: {described}{', the best so far' if is_best else ''}")
        if is_best:
            self.best = {"pairs": files, "accuracy": mean}
            state = self.model.weights | self._values()
            pyshard.save_training_state(self.paths.in_output("best"), state)
        return is_best

    def run(self) -> None:
        with pyshard.Checkpointer(self.paths.output, keep=self.recipe.keep) as checkpointer:
            self._start(checkpointer)
            if self.step >= self.schedule.total:
                self.say("The run is complete. To go on, give it more steps or epochs.")
            elif not checkpointer.should_stop():  # That also keeps a second job out of the folder.
                with closing(
                    Monitor(self.ranks, self.say, self.paths.events, self.step)
                ) as monitor:
                    self._train(checkpointer, monitor)

    def _train(self, checkpointer: pyshard.Checkpointer, monitor: Monitor) -> None:
        recipe, device, total = self.recipe, self.ranks.device, self.schedule.total
        self.say(
            f"Training on {len(self.records):,} images in {self.records.num_classes:,} classes, "
            f"for {total:,} steps of {recipe.step_size:,} images."
        )
        batches = endless_batches(self.records, self.sampler, recipe, self.ranks)
        own, saved_step = self.ranks.share(recipe.step_size), self.step
        while self.step < total:
            with monitor.waiting_for_data():
                pixels, labels, bad_records = next(batches)
            if (problem := self._admit(bad_records)) is not None:
                if self.step > saved_step:
                    self._require_finite()
                    checkpointer.save(self.step, self._objects() | self._values())
                raise TrainingError(
                    f"{problem} Training has stopped after step {self.step}, and nothing is lost. "
                    "To go on past bad records, raise the recipe's max_bad_records."
                )

            pixels, labels = (each.to(device, non_blocking=True) for each in (pixels, labels))
            images, rate = augmented(pixels, recipe, self.step, own), self.schedule.rate(self.step)
            monitor.add(self.model.step(images, labels, rate), len(labels))
            self.sampler.advance()
            self.step += 1

            is_stopped, is_last = checkpointer.should_stop(), self.step == total
            is_logged = self.step % recipe.log_every == 0 or is_stopped or is_last
            is_saved = self.step % recipe.save_every == 0 or is_stopped or is_last
            is_scored = self.step % (recipe.evaluate_every or recipe.save_every) == 0 or is_last
            if is_logged:
                monitor.report(self.step, total, rate)
            if is_logged or is_saved or is_scored:
                self._require_finite()
            is_best = bool(self.pairs) and is_scored and self._validate(monitor)
            if is_saved or is_best:
                checkpointer.save(self.step, self._objects() | self._values())
                saved_step = self.step
            if is_stopped and not is_last:
                checkpointer.wait()
                self.say(f"Stopped by SIGTERM, and saved step {self.step}. Run it again to resume.")
                return
