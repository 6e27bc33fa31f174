"""What whynan knows of DeepSpeed's engine, which runs backward and the update on the script's behalf."""

from __future__ import annotations

from typing import Any

MODULE, CLASS = "deepspeed.runtime.engine", "DeepSpeedEngine"
# Called once for each update, however many micro-batches and parameter groups it has.
UPDATE = "_take_model_step"
# These exchange gradients between ranks.
BACKWARD_HOOKS = ("_backward_prologue", "_backward_prologue_per_tensor", "_backward_post_hook")


def is_engine(module: Any) -> bool:
    return any(kind.__name__ == CLASS for kind in type(module).__mro__)


def lacking_names(engine: Any) -> list[str]:
    """Those without which its updates cannot be followed."""
    wanted = [(engine, UPDATE), (engine, "zero_optimization_partition_weights")]
    if engine.fp16_enabled() and inner_optimizer(engine) is not None:
        wanted += [(engine.optimizer, "loss_scale"), (engine.optimizer, "overflow")]
    return [f"{type(owner).__name__}.{name}" for owner, name in wanted if not hasattr(owner, name)]


def inner_optimizer(engine: Any) -> Any:
    """The optimizer that steps the engine's flat copy of the weights. None if it steps the model's own."""
    is_wrapped = type(engine.optimizer).__module__.startswith("deepspeed.runtime")
    return getattr(engine.optimizer, "optimizer", None) if is_wrapped else None


def loss_scale(engine: Any) -> float | None:
    """None if it does not scale the loss."""
    return float(engine.optimizer.loss_scale) if engine.fp16_enabled() else None


def has_skipped(engine: Any) -> bool:
    return bool(getattr(engine.optimizer, "overflow", False))


def shards_weights(engine: Any) -> bool:
    return bool(engine.zero_optimization_partition_weights())
