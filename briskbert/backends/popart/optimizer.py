"""Our optimizers as PopART's, and their state in both directions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from briskbert.backends.popart.settings import enum
from briskbert.backends.session import OptimizerState
from briskbert.base.errors import InputError
from briskbert.config.options import Options
from briskbert.data.examples import Array
from briskbert.graph.names import popart_name, relaid
from briskbert.model.weights import Weights
from briskbert.optim.groups import TensorSettings


@dataclass(frozen=True)
class PopartOptimizer:
    options: Options
    trained: dict[str, TensorSettings]
    dtype: Any  # of the weights
    words_by_column: bool

    def __post_init__(self) -> None:
        if self.options.optim.clip_value and self.options.optim.max_grad_norm:
            raise InputError(
                "PopART clips each tensor or all together, not both. Add --max-grad-norm 0, or drop --clip-value."
            )

    @property
    def _is_sgd(self) -> bool:
        return self.options.optim.optimizer == "SGD"

    @property
    def _combined(self) -> bool:
        """Whether SGD adds gradients straight into its velocity, which saves memory but leaves nothing to clip."""
        return self._is_sgd and not (self.options.optim.clip_value or self.options.optim.max_grad_norm)

    def describe(self, rate: float, loss_scale: float) -> dict[str, Any]:
        """Each value is (value, is constant). Only the rate and the loss scale may change between steps."""
        optim = self.options.optim
        specific = {
            popart_name(name): {"learningRate": (rate * own.rate_scale, False)}
            | {key: (float(value), True) for key, value in self._constants(own).items()}
            for name, own in self.trained.items()
        }
        clips: list[Any] = [([name], optim.clip_value) for name in specific] if optim.clip_value else []
        clips += [(None, optim.max_grad_norm)] if optim.max_grad_norm else []
        if self._is_sgd:
            settings = {
                "accumulatorAndMomentum": enum(
                    f"SGDAccumulatorAndMomentum.{'Combined' if self._combined else 'Separate'}"
                )
            }
        else:
            settings = {
                "mode": enum("AdamMode.Lamb" if optim.optimizer == "LAMB" else "AdamMode.Adam"),
                "weight_decay_mode": enum(
                    f"WeightDecayMode.{'L2Regularization' if optim.optimizer == 'ADAM' else 'Decay'}"
                ),
                "accl1_type": enum("DataType.FLOAT16" if optim.m_dtype == "FLOAT16" else "DataType.FLOAT"),
                "accl2_type": enum("DataType.FLOAT16" if optim.v_dtype == "FLOAT16" else "DataType.FLOAT"),
            }
        values = {"defaultLearningRate": (rate, False), "lossScaling": (loss_scale, False)}
        return {
            "kind": "SGD" if self._is_sgd else "Adam",
            "values": values,
            "specific": specific,
            "clips": clips,
            "settings": settings,
        }

    def _constants(self, own: TensorSettings) -> dict[str, float]:
        optim, decay = self.options.optim, {"weightDecay": own.weight_decay}
        if self._is_sgd:
            return decay | {
                "momentum": own.momentum,
                "dampening": own.dampening,
                "velocityScaling": self.options.popart.velocity_scaling,
            }
        return decay | {
            "beta1": optim.beta1,
            "beta2": optim.beta2,
            "eps": optim.adam_eps,
            "maxWeightNorm": own.max_weight_norm,
        }

    def _slots(self, name: str) -> dict[str, tuple[str, Any]]:
        """Each of our slots' PopART name and type. Without momentum, SGD's velocity decides nothing."""
        optim, theirs = self.options.optim, popart_name(name)
        if self._is_sgd:
            prefix = "Accl___" if self._combined else "Accl1___"
            return {"velocity": (prefix + theirs, self.dtype)} if self.trained[name].momentum else {}
        kinds = {"m": (1, optim.m_dtype), "v": (2, optim.v_dtype)}
        return {
            slot: (f"Accl{n}___{theirs}", np.float16 if kind == "FLOAT16" else np.float32)
            for slot, (n, kind) in kinds.items()
        }

    def _stored_form(self, name: str, weight: torch.Tensor) -> tuple[float, torch.Tensor | float]:
        """PopART stores factor x slot + offset. A combined velocity has the next update's momentum and decay in it."""
        own, scaling = self.trained[name], self.options.popart.velocity_scaling
        if self._combined:
            return scaling * own.momentum, scaling * (1 - own.dampening) * own.weight_decay * weight
        return scaling if self._is_sgd else 1.0, 0.0

    def initializers(self, state: OptimizerState, weights: Weights) -> dict[str, Array]:
        """PopART resumes from initializers of these names."""
        arrays = {}
        for name in self.trained:
            factor, offset = self._stored_form(name, weights[name])
            for slot, (theirs, dtype) in self._slots(name).items():
                stored = factor * state.tensors[f"{slot}/{name}"].float() + offset
                arrays[theirs] = relaid(name, stored, self.words_by_column).numpy().astype(dtype)
            if not self._is_sgd:
                arrays[f"Step___{popart_name(name)}"] = np.array(state.updates, np.float32)
        return arrays

    def layout(self, weights: Weights) -> dict[str, tuple[list[int], str]]:
        """The shape and type of each tensor to read back: the trained weights and their state."""
        wanted = {}
        for name in self.trained:
            shape = list(relaid(name, weights[name], self.words_by_column).shape)
            for theirs, dtype in [(popart_name(name), self.dtype), *self._slots(name).values()]:
                wanted[theirs] = shape, np.dtype(dtype).str
        return wanted

    def from_device(self, arrays: dict[str, Array]) -> tuple[Weights, Weights]:
        """The trained weights, and the tensors of their state."""

        def ours(name: str, theirs: str) -> torch.Tensor:
            return relaid(name, torch.from_numpy(arrays[theirs]).float(), self.words_by_column).contiguous()

        weights = {name: ours(name, popart_name(name)) for name in self.trained}
        state = {f"velocity/{name}": torch.zeros_like(weight) for name, weight in weights.items() if self._is_sgd}
        for name, weight in weights.items():
            factor, offset = self._stored_form(name, weight)
            state |= {
                f"{slot}/{name}": (ours(name, theirs) - offset) / factor
                for slot, (theirs, _) in self._slots(name).items()
            }
        return weights, state
