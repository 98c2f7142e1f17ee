"""Follows the script's forward passes and steps, and tells the watchers to look."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..events import Step
from . import internals
from .channel import Channel
from .collectives import CollectiveWatch
from .hooks import Hooks
from .internals import Group
from .models import Models, kind_of, size_of
from .optimizers import OptimizerWatch, held_by
from .samples import Sampler
from .saves import SaveWatch
from .ties import TieWatch
from .unfilled import UnfilledWatch


class Watch:
    """A step counts if a training forward pass came since the last that did.

    So two optimizers in a row make one step, and get_state_dict's hidden step none.
    """

    def __init__(self, channel: Channel, steps: int, stop: Callable[[], None]) -> None:
        self.channel, self.last_step, self.stop = channel, steps, stop
        self.steps, self.iteration_open, self.fsdp_trained = 0, False, False
        self.trained = WeakIdKeyDictionary()  # the models, since the last step
        self.batch: str | None = None
        self.this_thread = threading.local()

        self.hooks = hooks = Hooks(channel)
        self.models = models = Models()
        hooks.wrap(*internals.GROUP_MADE, after=self.add_group)
        hooks.wrap(*internals.GROUP_BACKWARD, before=self.group_trains)
        self.collectives = CollectiveWatch(hooks, models)
        self.optimizers = OptimizerWatch(hooks, models)
        self.unfilled = UnfilledWatch(hooks, models)
        self.ties = TieWatch(hooks, models)
        self.sampler = Sampler(hooks, models)
        self.saves = SaveWatch(hooks, models)
        register_optimizer_step_post_hook(hooks.safely(self.after_step))
        self.wrap_forward()

    def add_group(self, group: Group, *_: Any, **__: Any) -> None:
        self.models.add_group(group, self.channel.stack())

    def group_trains(self, group: Group, *_: Any, **__: Any) -> None:
        shards = internals.shards_of(group)
        self.fsdp_trained |= any(shard.requires_grad for shard in shards)

    def wrap_forward(self) -> None:
        """PyTorch's global hooks are not shown keyword arguments before a call."""
        call, state = nn.Module.__call__, self.this_thread
        before = self.hooks.safely(self.before_model)
        after = self.hooks.safely(self.after_model)

        @functools.wraps(call)
        def watched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or vars(state).get("inside"):
                return call(module, *args, **kwargs)
            if internals.in_backward() or not is_main_thread():
                return call(module, *args, **kwargs)
            training = torch.is_grad_enabled() and any(
                weight.requires_grad for weight in module.parameters()
            )
            before(module, training, (args, kwargs))
            state.inside = True
            try:
                return call(module, *args, **kwargs)
            finally:
                state.inside = False
                after(module, training)

        nn.Module.__call__ = watched  # type: ignore[method-assign]

    def before_model(self, model: nn.Module, training: bool, inputs: object) -> None:
        self.models.known[model] = True
        self.collectives.inferring = not torch.is_grad_enabled()
        self.unfilled.before_forward(model)
        if not training:
            return
        self.end_iteration()
        if self.steps >= self.last_step > 0:
            self.optimizers.before_stopping(model)
            self.stop()
        if model not in self.trained:
            self.trained[model] = True
            self.ties.before_training(model)
        self.batch = self.sampler.digest_batch(inputs)
        self.collectives.partners.clear()

    def after_model(self, model: nn.Module, training: bool) -> None:
        self.collectives.inferring = False
        self.unfilled.after_forward()
        if training:
            self.sampler.send_batch(model, self.batch, self.collectives.partners)

    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.optimizers.after_any_step(optimizer)
        if not (trained := list(self.trained)):
            return
        self.trained.clear()
        self.steps += 1
        self.iteration_open = True
        self.optimizers.look_for_strays(optimizer, trained, self.steps == 1)
        if self.compares_now():
            held = held_by(self.optimizers.built)
            self.sampler.note_outsiders(trained, held)
        model = kind_of(max(trained, key=size_of))
        self.channel.send(Step(self.fsdp_trained, model, self.channel.stack()))

    def compares_now(self) -> bool:
        """A difference lasts, so a long run needs few looks: at powers of two."""
        return self.steps.bit_count() == 1 or self.steps == self.last_step

    def end_iteration(self) -> None:
        if self.iteration_open and self.compares_now():
            self.sampler.after_iteration(self.steps)
        self.iteration_open = False


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
