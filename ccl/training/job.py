"""`train(config, data, out)`: the one training job behind the command, the launcher and Ray."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from ccl.config import Config
from ccl.console import say
from ccl.errors import UserError
from ccl.evaluation.evaluator import Evaluation, evaluate_split, with_validated_threshold
from ccl.evaluation.swapping import with_swapped_accuracy
from ccl.files import refuse_inside
from ccl.models.gate import Gate
from ccl.models.network import build_network
from ccl.models.saved import FILE_NAME, TrainedModel, threshold_for
from ccl.models.weights import load_initial_weights
from ccl.paths import describe_paths
from ccl.report.page import write_report
from ccl.results import METRICS, PER_IMAGE, plain, publish
from ccl.training import run_folder
from ccl.training.checkpoints import Checkpoints
from ccl.training.dataset import TrainingData
from ccl.training.engine import Engine
from ccl.training.log import EPOCHS, STEPS, Log
from ccl.training.loop import fit
from ccl.training.schedule import Schedule, global_batch
from ccl.training.step import TrainingStep, resolve_batch_norm
from ccl.training.stored_features import StoredFeatures
from ccl.world import World, join_world

Results = dict[str, Any]

GATE_IMAGES = 128


def train(
    config: Config,
    data: str | Path,
    out: str | Path,
    *,
    score_test: bool = True,
    on_validation: Callable[[Results], None] | None = None,
) -> Results:
    """Train, or resume, the run in `out`; save the model; and return its results on the test split.

    A search passes `score_test=False`, and then gets the validation results. `on_validation` is called on every
    rank with each epoch's.
    """
    data, out = Path(data), Path(out)
    with join_world(config.train.timeout) as world:
        refuse_inside(out, data)
        paths = describe_paths(config, world.device) | {"batch_norm": resolve_batch_norm(config.train, world)}
        earlier = world.on_first(lambda: run_folder.earlier_record(out, config)) or {}
        batch = global_batch(config.train, world.size, earlier.get("batch"))
        images = TrainingData(data, config, batch, world)
        if not score_test and images.val is None:
            raise UserError(f"--data: {data} has no validation images: set --eval.holdout above 0")
        if earlier.get("fingerprint", images.fingerprint) != images.fingerprint:
            raise UserError(
                f"--out: {out} holds a run on other data ({earlier['images']} images in {earlier['data']}; "
                f"now {len(images.train)}, with other names or labels): choose another folder"
            )
        model = _new_model(config, images.classes, resuming=bool(earlier))
        model.prepare_heatmaps(world.device)
        with run_folder.claim(out, world):
            record = {
                "data": str(data.resolve()),
                "images": len(images.train),
                "fingerprint": images.fingerprint,
            }
            job = _Job(model, images, out, world, batch, on_validation)
            paths |= {
                "precision": str(job.step.precision).removeprefix("torch."),
                "step": str(job.step.acceleration),
            }
            record |= {"batch": batch, "ranks": world.size, "paths": paths}
            world.on_first(lambda: run_folder.write_config(out, config, record))
            say(
                f"{len(images.train):,} images of {len(images.classes)} classes, batch {batch}, {world.size} rank(s)"
            )
            say(plain(paths))
            job.run()
            return job.finish(score_test, paths)


def _new_model(config: Config, classes: list[str], resuming: bool) -> TrainedModel:
    torch.manual_seed(config.seed)
    network = build_network(config.model, len(classes))
    if not resuming:
        load_initial_weights(network, config.model, classes)
    return TrainedModel(network, config, classes, threshold_for(config))


class _Job:
    def __init__(
        self,
        model: TrainedModel,
        data: TrainingData,
        out: Path,
        world: World,
        batch: int,
        on_validation: Callable[[Results], None] | None,
    ) -> None:
        self.model, self.data, self.out, self.world, self.on_validation = (
            model,
            data,
            out,
            world,
            on_validation,
        )
        config = model.config.train
        self.schedule = Schedule(config, batch, data.sampler.steps_per_epoch)
        self.checkpoints = Checkpoints(out / "checkpoints", config.keep_checkpoints, world)
        self.start, state = self.checkpoints.load(self.schedule.last)
        self.step = TrainingStep(model.network, model.config, self.schedule.last * batch, world)
        micro_batch = batch // (world.size * config.accumulation)
        fp16 = self.step.precision == torch.float16
        self.engine = Engine(self.step, self.step.parameter_groups(), config, micro_batch, world, state, fp16)
        self.micro_batch = micro_batch
        self.stored: StoredFeatures | None = None
        self.validated: tuple[int, Evaluation] | None = None

    def run(self) -> None:
        if self.start:
            say(f"Resuming after step {self.start} of {self.schedule.last}.")
        steps = range(self.start, self.schedule.last)
        if steps:
            self._prepare()
        self.log = Log(self.out, self.start, self.world)
        with closing(self.log), closing((self.stored or self.data).batches(steps)) as batches:
            fit(self.engine, batches, self.schedule, self.log, self._save, self._after_epoch)

    def _prepare(self) -> None:
        config, gate = self.model.config, self.model.network.extractor
        if isinstance(gate, Gate) and not self.start:
            gate.load_state_dict(self.world.on_first(lambda: self._fit(gate)))
        example = self.step.example_images(self.micro_batch)
        if config.model.frozen and config.loader.augment == "none":
            stored = StoredFeatures(self.step, self.data, self.out / "checkpoints", self.world)
            if stored.fits():
                stored.compute()
                self.stored, example = stored, torch.rand(len(example), *stored.shape, device=example.device)
            else:
                say("The features are too large to store, and are computed in each step.")
        self.step.speed_up(example)

    @torch.no_grad()
    def _fit(self, gate: Gate) -> dict[str, torch.Tensor]:
        say("Fitting the gate.")
        images, classes = zip(*self.data.sample_in_pairs(GATE_IMAGES), strict=True)
        gate.fit(
            torch.cat([self.model.network.features(batch) for batch in images]).float(), torch.cat(classes)
        )
        return {name: tensor.cpu() for name, tensor in gate.state_dict().items()}

    def finish(self, score_test: bool, paths: dict[str, str]) -> Results:
        world, out, model = self.world, self.out, self.model
        if self.data.val:
            model = with_validated_threshold(model, self._validate(self.schedule.last), world)
        world.on_first(lambda: model.save(out / FILE_NAME))

        split = self.data.test if score_test else self.data.val
        assert split
        evaluation = evaluate_split(model.evaluating(world.device), split, world, per_image=out / PER_IMAGE)
        results = world.on_first(lambda: evaluation.tally.results(model.threshold.source))
        results = with_swapped_accuracy(results, model, split, world)
        if model.config.eval.resize:
            crop = evaluate_split(model, split, world, protocol="crop", per_image=out / f"crop.{PER_IMAGE}")
            results["crop"] = world.on_first(lambda: crop.tally.results(model.threshold.source))
        results |= {"split": split.name, "steps": self.schedule.last, "paths": paths}
        results["left_out"] = self.data.pool_left_out()
        world.on_first(
            lambda: write_report(out, results, evaluation, model, self.log.rows(STEPS), self.log.rows(EPOCHS))
        )
        publish(results, out)
        say(f"Model: {out / FILE_NAME}\nReport: {out / 'report.html'}")
        return results

    def _save(self, step: int) -> None:
        self.step.merge_statistics()
        self.checkpoints.save(step, self.engine.state())

    def _after_epoch(self, step: int) -> None:
        self.data.pool_left_out()
        # On stored features an epoch takes far less time than a validation, so only a search asks for one.
        if not self.data.val or (self.stored and not self.on_validation):
            return
        tally = self._validate(step).tally
        results = self.world.on_first(lambda: tally.results(self.model.threshold.source))
        # The fixed threshold is chosen at the end, so only metrics that need none are shown on the way.
        row: Results = {
            key: results[key]
            for key in ("top1_cls", "max_box_acc", "max_box_acc_v2", "pxap")
            if key in results
        }
        epoch = step // self.schedule.steps_per_epoch
        say(
            f"Epoch {epoch}, validation: "
            + ", ".join(f"{METRICS[key]} {value:.1f}" for key, value in row.items())
        )
        row |= {"step": step, "epoch": epoch}
        self.log.write(EPOCHS, row)
        if self.on_validation:
            self.on_validation(row)
        self.step.train()

    def _validate(self, step: int) -> Evaluation:
        assert self.data.val
        if self.validated is None or self.validated[0] != step:
            self.validated = (
                step,
                evaluate_split(self.model.evaluating(self.world.device), self.data.val, self.world),
            )
        return self.validated[1]
