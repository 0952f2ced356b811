"""A client's round with a user's LightningModule, which has its own steps and optimizers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fl_lightning.data.batches import Batches, InOrder, Shard
from fl_lightning.data.lazy import datamodule_in
from fl_lightning.errors import InputError
from fl_lightning.models.lightning_module import Loader, Stretch
from fl_lightning.models.snapshot import Changes
from fl_lightning.settings.train import TrainSettings

from .training import StepHook, after_step, before_step, trainable


class StepWatch:
    """A callback that sums the loss, and runs the hooks and the schedule around each step."""

    def __init__(
        self, batches: Batches, settings: TrainSettings, round_: int, hooks: Sequence[StepHook]
    ) -> None:
        self.loss_sum: Tensor | float = 0.0
        self.examples = 0
        """Those of the steps that returned a loss."""
        self._batches, self._settings, self._round, self._hooks = batches, settings, round_, hooks
        self._step, self._has_stepped = 0, False
        self._own_rates: list[tuple[dict[str, Any], Any]] = []

    def on_train_start(self, trainer: Any, module: Any) -> None:
        for optimizer in trainer.optimizers:
            optimizer.step = self._wrapped_step(optimizer, module)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        epoch = trainer.current_epoch % self._settings.epochs
        self._step = epoch * trainer.num_training_batches + index

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            size = self._batches.sizes[self._step]
            scale = size * trainer.accumulate_grad_batches  # Lightning has divided by that
            self.loss_sum = self.loss_sum + loss.detach().float().mean() * scale
            self.examples += size

    def finish(self) -> None:
        """Raise if the hooks were passed by, and let go of them."""
        settings, hooks, self._hooks = self._settings, self._hooks, ()
        is_needed = hooks or settings.warmup_steps or settings.schedule != "constant"
        if is_needed and self.examples and not self._has_stepped:
            raise InputError(
                "the module never calls its optimizer's step, which the method or [train] needs"
            )

    def _wrapped_step(self, optimizer: Any, module: Any) -> Callable[..., Any]:
        """Wrap `step` itself, since a module may go round Lightning's hooks to call it."""
        own_step = optimizer.step

        def step(closure: Callable[[], Any] | None = None, **options: Any) -> Any:
            parameters: dict[str, Tensor] = {}

            def with_gradients() -> Any:
                self._unscale()
                loss = closure() if closure else None
                if self._hooks:
                    own = {id(p) for group in optimizer.param_groups for p in group["params"]}
                    parameters.update((n, p) for n, p in trainable(module).items() if id(p) in own)
                    before_step(self._hooks, parameters)
                self._scale(optimizer)
                return loss

            if closure:
                self._scale(optimizer)  # L-BFGS reads its rate before it calls the closure
                result = own_step(closure=with_gradients, **options)
            else:
                with_gradients()
                result = own_step(**options)
            self._unscale()
            after_step(self._hooks, parameters)
            self._has_stepped = True
            return result

        vars(step)["_wrapped_by_lr_sched"] = True  # or a later scheduler would take it for a method
        return step

    def _scale(self, optimizer: Any) -> None:
        """Apply `train.schedule` for this step alone, so that the module's schedulers miss it."""
        factor = self._settings.lr_factor(self._round, self._step, len(self._batches))
        if factor != 1:
            self._own_rates = [(g, g["lr"]) for g in optimizer.param_groups if g.get("lr")]
            for group, rate in self._own_rates:
                group["lr"] = rate * factor

    def _unscale(self) -> None:
        while self._own_rates:
            group, group["lr"] = self._own_rates.pop()


def stretch_of(
    shard: Shard, batches: Batches, round_: int, earlier: Changes | None, watch: StepWatch
) -> Stretch:
    settings = shard.config.train
    epochs, steps = settings.epochs, len(batches) // settings.epochs
    loader = Loader(
        steps,
        lambda epoch: (batches[epoch % epochs * steps + step] for step in range(steps)),
        settings.batch_size,
        shard.examples,
    )
    validation = None
    if shard.validation:
        draw = shard.draw("validation", round_)
        validation = Loader.of(
            InOrder(shard.validation, shard.normalise, settings.batch_size, draw)
        )
    return Stretch(
        loader,
        range((round_ - 1) * epochs, round_ * epochs),
        validation,
        datamodule_in(shard.examples.inputs),
        earlier,
        is_last=round_ == settings.rounds,
        callbacks=[watch],
    )
