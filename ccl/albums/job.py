"""`train(config, data, out)`: the one album training behind the command, the launcher and Ray."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ccl.albums import pairs
from ccl.albums.config import AlbumConfig
from ccl.albums.data import Splits, assign_roles, fingerprint, with_features
from ccl.albums.layouts import read_albums
from ccl.albums.preparation import check_trainable, describe_data, describe_paths, new_model
from ccl.albums.sampler import AlbumSampler
from ccl.albums.saved import AlbumModel
from ccl.albums.scoring import Best, Scored, validate
from ccl.albums.step import AlbumStep
from ccl.console import say
from ccl.errors import UserError
from ccl.files import refuse_inside
from ccl.models.saved import FILE_NAME
from ccl.report.albums import write_evaluation
from ccl.results import METRICS, plain, publish
from ccl.tensor_files import save_tensors
from ccl.training import run_folder
from ccl.training.checkpoints import Checkpoints
from ccl.training.engine import Engine
from ccl.training.log import EPOCHS, STEPS, Log
from ccl.training.loop import fit
from ccl.training.schedule import Schedule, global_batch
from ccl.world import join_world

Results = dict[str, Any]

TABLE, TABLE_FORMAT = "table.safetensors", "ccl counterfactual table"


def train(
    config: AlbumConfig,
    data: str | Path,
    out: str | Path,
    *,
    score_test: bool = True,
    on_validation: Callable[[Results], None] | None = None,
) -> Results:
    """Train, or resume, the run in `out`; save its best epoch's model; and return that one's test results.

    A search passes `score_test=False`, and then gets the validation results. `on_validation` is called on every
    rank with each epoch's.
    """
    data, out = Path(data), Path(out)
    with join_world(config.train.timeout) as world:
        refuse_inside(out, data)
        paths = describe_paths(config, world.device)
        earlier = world.on_first(lambda: run_folder.earlier_record(out, config)) or {}
        batch = global_batch(config.train, world.size, earlier.get("batch"))
        collection = read_albums(data)
        check_trainable(collection, config, needs_validation=not score_test)
        collection = with_features(collection, config.features, world)
        splits = assign_roles(collection.albums, config.eval.holdout)
        identity = fingerprint(splits.train) + fingerprint(splits.val)
        if earlier.get("fingerprint", identity) != identity:
            raise UserError(
                f"--out: {out} holds a run on other albums, scores or features (in {earlier['data']}): "
                "choose another folder"
            )
        if len(set(world.gather(identity))) > 1:
            raise UserError(f"--data: the ranks find different albums in {data}")
        say(describe_data(collection, splits) + f"; batch {batch}, {world.size} rank(s)\n{plain(paths)}")
        model, step, facts = new_model(config, collection, splits, world)
        with run_folder.claim(out, world):
            record = {"data": str(data.resolve()), "albums": len(splits.train), "fingerprint": identity}
            record |= {"batch": batch, "ranks": world.size, "paths": paths, **facts}
            job = _Job(model, step, splits, out, batch, on_validation)
            world.on_first(lambda: run_folder.write_config(out, config, record))
            job.run()
            return job.finish("test" if score_test else "val", facts | {"paths": paths})


class _Job:
    def __init__(
        self, model: AlbumModel, step: AlbumStep, splits: Splits, out: Path, batch: int,
        on_validation: Callable[[Results], None] | None,
    ) -> None:  # fmt: skip
        self.model, self.step, self.splits, self.out = model, step, splits, out
        self.world, self.on_validation, config = step.world, on_validation, model.config.train
        self.sampler = AlbumSampler(
            splits.train, config, model.config.seed, batch, sum(model.network.noise_sizes)
        )
        self.schedule = Schedule(config, batch, self.sampler.steps_per_epoch, config.decay)
        self.checkpoints = Checkpoints(out / "checkpoints", config.keep_checkpoints, self.world)
        self.start, state = self.checkpoints.load(self.schedule.last)
        self.best = Best.from_state(state or {})
        micro_batch, fp16 = (
            batch // (self.world.size * config.accumulation),
            model.network.precision == torch.float16,
        )
        self.engine = Engine(step, step.parameter_groups(), config, micro_batch, self.world, state, fp16)
        self.row: Results = {}

    def run(self) -> None:
        if self.start:
            say(f"Resuming after step {self.start} of {self.schedule.last}.")
        self.log = Log(self.out, self.start, self.world)
        with closing(self.log):
            fit(
                self.engine,
                self._batches(),
                self.schedule,
                self.log,
                self._save,
                self._after_epoch,
                self.sampler.size,
            )

    def finish(self, split: str, facts: Results) -> Results:
        if self.schedule.last % self.schedule.steps_per_epoch:  # no checkpoint holds this choice
            self._validate(self.schedule.last)
        results = self.world.on_first(lambda: self._write(split, facts))
        publish(results, self.out)
        say(f"Model: {self.out / FILE_NAME}\nReport: {self.out / 'report.html'}")
        return results

    def _batches(self) -> Iterator[list[Tensor]]:
        world = self.world
        for draw in self.sampler.draws(range(self.start, self.schedule.last), world.rank, world.size):
            yield [torch.from_numpy(part).to(world.device, non_blocking=True) for part in draw]

    def _save(self, step: int) -> None:
        """Validation comes first, so that a checkpoint at an epoch's end holds that epoch's verdict."""
        epoch, within = divmod(step, self.schedule.steps_per_epoch)
        if not within and (row := self._validate(step)):
            shown = (f"{METRICS[key]} {value:.1f}" for key, value in row.items() if key in METRICS)
            say(f"Epoch {epoch}, validation: {', '.join(shown)}")
            self.row = row | {"step": step, "epoch": epoch}
            self.log.write(EPOCHS, self.row)
        self.checkpoints.save(step, self.engine.state() | self.best.state())

    def _after_epoch(self, step: int) -> None:
        if self.on_validation:
            self.on_validation(self.row)

    def _validate(self, step: int) -> Results:
        verdict = self.world.on_first(lambda: validate(self.model, self.splits.val, step))
        self.best.offer(verdict, step, self.step)
        return verdict.row

    def _write(self, split: str, facts: Results) -> Results:
        assert self.best.weights
        self.step.load_state_dict(self.best.weights)
        model, out, albums = replace(self.model, head=self.best.head), self.out, self.splits.train
        model.save(out / FILE_NAME)
        scored = Scored(model, getattr(self.splits, split))
        results = scored.results(model.head) | {"split": split, "steps": self.schedule.last}
        results |= {"best_epoch": self.best.step / self.schedule.steps_per_epoch} | facts
        if self.step.table is not None:
            rows = torch.arange(len(self.step.table), device=self.world.device)
            table = self.step.supervision(rows).detach().cpu()
            header = {"events": model.events, "albums": {album.name: album.photos for album in albums}}
            save_tensors(out / TABLE, TABLE_FORMAT, {"table": table}, header)
            if self.step.table.requires_grad and any(album.scores for album in albums):
                results["event_pairs"] = pairs.pair_rows(pairs.found_pairs(model, albums, table), "photos")
        write_evaluation(out, results, [scored], self.log.rows(STEPS), self.log.rows(EPOCHS))
        return results
