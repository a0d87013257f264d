"""What the libraries around a model hide of its step: FSDP1's flat weights, pipeline stages, DeepSpeed, the trainers.

None of them is imported here. Each is looked at only once the program has loaded it.
"""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from gradtap._torch.modules import members
from gradtap._torch.python_stack import frames

# The module, class and method at which each library tells a fact.
LIBRARY_METHODS = {
    "stage_forward": [("torch.distributed.pipelining.stage", "_PipelineStageBase", "forward_one_chunk")],
    "stage_scale": [("torch.distributed.pipelining.stage", "_PipelineStageBase", "scale_grads")],
    "stage_rehearsal": [
        ("torch.distributed.pipelining.stage", "PipelineStage", name)
        for name in ("_forward_metadata_inference", "_backward_metadata_inference", "_shape_inference")
    ],
    "engine_forward": [("deepspeed.runtime.engine", "DeepSpeedEngine", "forward")],
    "engine_step": [("deepspeed.runtime.engine", "DeepSpeedEngine", "_take_model_step")],
    "trainer_begin": [("transformers.trainer_callback", "CallbackHandler", "on_train_begin")],
    "strategy_begin": [
        ("lightning.pytorch.strategies.strategy", "Strategy", "on_train_start"),
        ("pytorch_lightning.strategies.strategy", "Strategy", "on_train_start"),
    ],
}


def loaded_methods(key: str) -> Iterator[tuple[type, str]]:
    for module, kind, name in LIBRARY_METHODS[key]:
        owner = getattr(sys.modules.get(module), kind, None)
        if owner is not None and name in vars(owner):
            yield owner, name


class Fragment(NamedTuple):
    """This rank's part of one parameter."""

    weight: Tensor
    grad: Tensor | None
    shard: str | None  # as from `shard_of`


def flat_shards(root: nn.Module) -> dict[int, str]:
    """By id, which shard each parameter under FSDP1 is: the flat ones, and with `use_orig_params` their views."""
    found: dict[int, str] = {}
    for module in members(root):
        handle = vars(module).get("_handle")
        if (flat := getattr(handle, "flat_param", None)) is not None and handle is not None:
            shard = f"flat:{handle.rank}/{handle.world_size}" if handle.uses_sharded_strategy else ""
            found.update((id(parameter), shard) for parameter in (flat, *(flat._params or ())))
    return found


def is_flat(parameter: Tensor) -> bool:
    return hasattr(parameter, "_shard_param_infos")


def is_trained_through_views(parameter: Tensor) -> bool:
    """Under `use_orig_params` a flat parameter gets the gradient, while the optimizer holds its views."""
    return is_flat(parameter) and getattr(parameter, "_params", None) is not None


def is_flattened(parameter: Tensor) -> bool:
    """Whether FSDP1 manages it."""
    return hasattr(parameter, "_fsdp_flattened") or is_flat(parameter)


def unflattened(flat: Any, shard: str | None) -> Iterator[tuple[nn.Module, str, Fragment]]:
    """Each module's parameter that lies in this rank's shard of a flat one."""
    if flat.grad is None or flat.grad.shape != flat._local_shard.shape:  # under `no_sync` it is not reduced yet
        return
    for info, place in zip(flat._param_infos, flat._shard_param_infos, strict=True):
        if place.in_shard:
            span = slice(place.offset_in_shard, place.offset_in_shard + place.numel_in_shard)
            yield info.module, info.param_name, Fragment(flat._local_shard.detach()[span], flat.grad[span], shard)


def is_partitioned(parameter: Tensor) -> bool:
    """By ZeRO 3."""
    return hasattr(parameter, "ds_id")


def engine_fragment(engine: Any, parameter: Any) -> Fragment | None:
    """Just before DeepSpeed's step. The weight is the float32 one that its optimizer moves."""
    import torch.distributed as dist

    zero = engine.optimizer
    if not parameter.requires_grad:
        return None
    if is_partitioned(parameter):
        rank, size = dist.get_rank(parameter.ds_process_group), parameter.ds_tensor.ds_numel
        length = max(0, min(size, parameter.ds_numel - rank * size))  # the last shards are padded
        weight = zero._get_fp32_opt_state_partition(parameter, release_swap_buffers=False)[0][:length]
        grad = zero._get_fp32_grad_state_partition(parameter, release_swap_buffers=False)[0]
        return Fragment(weight.detach(), grad.view(-1)[:length], f"zero:{rank}")
    if not hasattr(parameter, "_hp_mapping"):
        return Fragment(parameter.detach(), parameter.grad, "")
    if (mapping := parameter._hp_mapping) is None:
        return None
    grad, place = mapping.get_lp_grad_fragment(parameter._index_in_param_group), mapping.lp_fragment_address
    if grad.numel() == parameter.numel():  # in bfloat16 each rank has all of it
        grad = grad.reshape(-1)[place.start : place.start + place.numel]
    return Fragment(mapping.hp_fragment.detach(), grad, f"zero:{dist.get_rank(parameter._dp_group)}")


def engine_optimizer(engine: Any) -> Optimizer | None:
    """PyTorch's own, inside DeepSpeed's. An engine for inference has none."""
    inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
    return inner if isinstance(inner, Optimizer) else None


def engine_swaps(engine: Any) -> bool:
    """Whether its gradients and weights lie on disk, from where looking at them would fetch them."""
    return bool(getattr(engine.optimizer, "swap_optimizer", False))


def running_engine() -> Any:
    """DeepSpeed's, if this code runs inside its `backward`."""
    module = sys.modules.get("deepspeed.runtime.engine")
    if module is None:
        return None
    for frame in frames(sys._getframe(1)):
        if frame.f_code.co_name == "backward" and frame.f_globals is vars(module):
            return frame.f_locals.get("self")
    return None


def engine_loss_scale(engine: Any) -> float | None:
    """None if it has no scaler, and so applies a step that is not finite."""
    optimizer = engine.optimizer
    for owner, name in ((optimizer, "torch_autocast_gradscaler"), (engine, "torch_autocast_z0_gradscaler")):
        if (scaler := getattr(owner, name, None)) is not None:
            return float(scaler.get_scale())
    if not engine.fp16_enabled():
        return None
    holder = getattr(optimizer, "loss_scale_config", optimizer)
    return float(optimizer.loss_scale if hasattr(optimizer, "loss_scale") else holder.cur_scale)
