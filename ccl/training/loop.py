"""The training loop. It only orders the events, and knows nothing of images."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from ccl.console import progress
from ccl.errors import StoppedError
from ccl.lifetime import deferred_stop
from ccl.training.engine import Engine
from ccl.training.log import Log
from ccl.training.schedule import Schedule


def fit(
    engine: Engine,
    batches: Iterator[Sequence[Tensor]],
    schedule: Schedule,
    log: Log,
    save: Callable[[int], None],
    after_epoch: Callable[[int], None],
    images_per_sample: int = 1,
) -> None:
    """Train from the step after `log.step` to the schedule's last. `save` and `after_epoch` get the step."""
    config, note, batch = schedule.config, "", schedule.batch * images_per_sample
    images = schedule.last * batch, log.step * batch
    with deferred_stop() as stop, progress("Training", *images) as advance:
        for step in range(log.step + 1, schedule.last + 1):
            engine.set_rate(schedule.rate(step))
            for _ in range(config.accumulation):
                with log.waiting():
                    inputs = next(batches)
                log.add(engine.learn(*inputs))

            epoch = step / schedule.steps_per_epoch
            stopping = engine.world.any(stop.is_set())
            saving = (
                stopping or epoch.is_integer() or step % config.checkpoint_every == 0 or step == schedule.last
            )
            if saving or step % config.log_every == 0:
                loss = log.flush(step, batch, epoch=epoch, lr=schedule.rate(step))
                note = f"epoch {epoch:.1f}/{config.epochs}  loss {loss:.3f}"
            advance(batch, note)
            if saving:
                save(step)
                if epoch.is_integer() and not stopping:
                    after_epoch(step)
                if engine.world.any(stop.is_set()):
                    raise StoppedError(
                        f"stopped and saved at step {step}; run the same command again to resume"
                    )
                log.restart_clock()
