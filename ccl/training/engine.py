"""The DeepSpeed engine, with a state that does not depend on the ZeRO stage or the number of ranks."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ccl.config import EngineConfig
from ccl.errors import UserError
from ccl.training.loss_scale import LossScale
from ccl.world import World, start_process_group

MOMENTS = ("exp_avg", "exp_avg_sq")


class Engine:
    """Trains `module`, whose forward returns its loss terms, with Adam.

    `groups` pairs a factor on the learning rate with the parameters that it applies to. `state` is an earlier
    engine's. The module does its own autocast; for fp16 it needs `scale_loss`.
    """

    def __init__(
        self,
        module: nn.Module,
        groups: Sequence[tuple[float, list[nn.Parameter]]],
        config: EngineConfig,
        micro_batch: int,
        world: World,
        state: Mapping[str, Tensor] | None = None,
        scale_loss: bool = False,
    ) -> None:
        deepspeed = _import_deepspeed(world.device)
        start_process_group(world.device)
        self.module, self.world, self.stage = module, world, config.zero_stage
        if state:  # ZeRO copies the weights when it starts, and would ignore later ones
            module.load_state_dict({name: state[f"model/{name}"] for name in module.state_dict()})
        for factor, parameters in groups:
            for parameter in parameters:
                parameter.requires_grad_(factor > 0)
        self.trained = {
            name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad
        }
        if not self.trained:
            raise UserError(
                "these settings leave nothing to train: every layer is frozen, or has a rate of 0"
            )
        module.to(world.device)
        self.adam = torch.optim.Adam(
            [
                {"params": parameters, "factor": factor}
                for factor, parameters in groups
                if factor and parameters
            ],
            fused=True,
        )
        settings = {
            "train_micro_batch_size_per_gpu": micro_batch,
            "gradient_accumulation_steps": config.accumulation,
            "gradient_clipping": 0.0,  # DeepSpeed clips at 1 unless told
            "zero_optimization": {
                "stage": self.stage,
                "reduce_bucket_size": 25_000_000,
                "overlap_comm": world.device.type == "cuda",
            },
            "timers": {"throughput": {"enabled": False}},  # it would wait for the GPU twice a step
        }
        self.engine = deepspeed.initialize(model=module, optimizer=self.adam, config=settings)[0]
        if self.stage == 0:  # ZeRO's flat buffers take contiguous weights only, as does the first broadcast
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            self.engine.enable_backward_allreduce = world.size > 1
        self.loss_scale = LossScale(self.trained.values()) if scale_loss else None
        self.updates = 0  # Adam's own count of steps, which an overflow does not advance
        if state:
            self._restore(state)

    def set_rate(self, rate: float) -> None:
        for group in self.adam.param_groups:
            group["lr"] = rate * group["factor"]

    def learn(self, *inputs: Tensor) -> dict[str, Tensor]:
        """One micro-step. Returns the loss terms, which stay on the device."""
        terms = self.engine(*inputs)
        self.engine.backward(terms["loss"] * self.loss_scale.value if self.loss_scale else terms["loss"])
        boundary = self.engine.is_gradient_accumulation_boundary()
        overflow = boundary and self.loss_scale is not None and self.stage == 0 and self._drop_overflow()
        self.engine.step()
        if boundary:
            applied = self.engine.was_step_applied() and not overflow  # ZeRO skips an overflow by itself
            self.updates += applied
            if self.loss_scale:
                self.loss_scale.update(applied)
        return terms

    def state(self) -> dict[str, Tensor]:
        """Whole tensors by name. Every rank must call this."""
        from deepspeed.utils import safe_get_full_optimizer_state

        state = {f"model/{name}": tensor for name, tensor in self.module.state_dict().items()}
        state["updates"] = torch.tensor(self.updates)
        if self.loss_scale:
            state["loss_scale"] = torch.tensor([self.loss_scale.value, self.loss_scale.clean_steps])
        self._link_moments()
        for name, parameter in self.trained.items() if self.updates else ():
            for moment in MOMENTS:
                state[f"{moment}/{name}"] = (
                    safe_get_full_optimizer_state(parameter, moment).cpu()
                    if self.stage
                    else self.adam.state.get(parameter, {}).get(moment, torch.zeros_like(parameter))
                )
        return state

    def _restore(self, state: Mapping[str, Tensor]) -> None:
        from deepspeed.utils import safe_set_full_optimizer_state

        self.updates = int(state["updates"])
        if self.loss_scale and "loss_scale" in state:
            self.loss_scale.value, self.loss_scale.clean_steps = state["loss_scale"].tolist()
        if not self.updates:
            return
        for group in self.adam.param_groups:  # under ZeRO each holds this rank's flat share
            for held in group["params"]:
                self.adam.state[held] = {moment: torch.zeros_like(held) for moment in MOMENTS}
                self.adam.state[held]["step"] = held.new_tensor(self.updates)
        self._link_moments()
        for name, parameter in self.trained.items():
            for moment in MOMENTS:
                saved = state[f"{moment}/{name}"].to(parameter.device)
                if self.stage:
                    safe_set_full_optimizer_state(parameter, saved, moment)
                else:
                    self.adam.state[parameter][moment].copy_(saved)

    def _link_moments(self) -> None:
        """ZeRO maps Adam's moments to the parameters only once, after stepping the first group alone."""
        if self.stage:
            self.engine.optimizer._relink_hp_params_optimizer_state()

    def _drop_overflow(self) -> bool:
        gradients = [parameter.grad for parameter in self.trained.values() if parameter.grad is not None]
        overflow = not nn.utils.get_total_norm(gradients).isfinite()
        if overflow:
            self.engine.zero_grad()
        return overflow


def _import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    os.environ.setdefault("LOCAL_RANK", "0")
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # This op serves only inference, and would be compiled on the first start, which needs a C++ compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed
