"""PopART's optimizers. `_update` takes the gradient summed over micro-batches and replicas, without the loss scale."""

import numpy as np

from .api import AdamMode, DataType, SGDAccumulatorAndMomentum, WeightDecayMode, require


class Optimizer:
    _DEFAULTS = ()

    def __init__(self, values, clips, *kind):
        names = {"default" + key[0].upper() + key[1:]: key for key, _ in self._DEFAULTS}
        self._check(values, [*names, "lossScaling"])
        require(
            len(clips) == 1 or all(clip.weightIds is not None for clip in clips),
            "clipAllWeights must be the only group",
        )
        self._values = {key: (value, True) for key, value in (*self._DEFAULTS, ("lossScaling", 1.0))}
        self._values.update((names.get(key, key), pair) for key, pair in values.items())
        self._clips, self._kind, self._specific = list(clips), (type(self), *kind), {}

    @staticmethod
    def _check(values, known):
        for key, pair in values.items():
            require(key in known, f"unknown optimizer value {key}")
            require(isinstance(pair, tuple) and isinstance(pair[1], bool), f"{key} must be a tuple (value, is_const)")
            require(not key.endswith("earningRate") or pair != (0, True), "a constant learning rate of 0")

    def insertSpecific(self, tensor_id, values, /):
        require(tensor_id not in self._specific, f"{tensor_id} has specific values already")
        self._check(values, dict(self._DEFAULTS))
        self._specific[tensor_id] = values

    def _of(self, name):
        return {key: value for key, (value, _) in {**self._values, **self._specific.get(name, {})}.items()}

    def _fixed(self):
        """What a replacement must share."""
        groups = {None: self._values, **self._specific}
        constants = {name: {key: pair[1] and pair for key, pair in values.items()} for name, values in groups.items()}
        return self._kind, constants, [(clip.weightIds, clip.maxNorm) for clip in self._clips]

    def _clip(self, gradients):
        for clip in self._clips:
            names = list(gradients) if clip.weightIds is None else clip.weightIds
            norm = np.sqrt(sum(np.square(gradients[name], dtype=np.float64).sum() for name in names))
            gradients.update(
                {name: gradients[name] * np.float32(clip.maxNorm / max(norm, clip.maxNorm)) for name in names}
            )


class SGD(Optimizer):
    _DEFAULTS = (
        ("learningRate", 0.1),
        ("weightDecay", 0.0),
        ("momentum", 0.0),
        ("dampening", 0.0),
        ("velocityScaling", 1.0),
    )

    def __init__(self, pyd, clip_norm_settings=(), accumulatorAndMomentum=SGDAccumulatorAndMomentum.Combined):
        super().__init__(pyd, clip_norm_settings, accumulatorAndMomentum)
        self._combined = accumulatorAndMomentum == SGDAccumulatorAndMomentum.Combined

    def _state(self, name, w):
        own = self._of(name)
        decay = own["velocityScaling"] * (1 - own["dampening"]) * own["weightDecay"] * w
        return {"Accl___": decay.astype(w.dtype)} if self._combined else {"Accl1___": np.zeros_like(w)}

    def _update(self, name, w, g, state):
        own = self._of(name)
        scaling, momentum, undamped, decay = (
            own["velocityScaling"],
            own["momentum"],
            1 - own["dampening"],
            own["weightDecay"],
        )
        if self._combined:
            v = state["Accl___"] / scaling + undamped * g
            w = w - own["learningRate"] * v
            return w, {"Accl___": scaling * (momentum * v + undamped * decay * w)}
        v = momentum * state["Accl1___"] / scaling + undamped * (g + decay * w)
        return w - own["learningRate"] * v, {"Accl1___": scaling * v}


class Adam(Optimizer):
    _DEFAULTS = (
        ("learningRate", 0.1),
        ("weightDecay", 0.0),
        ("beta1", 0.9),
        ("beta2", 0.999),
        ("eps", 1e-6),
        ("maxWeightNorm", 10.0),
    )

    def __init__(
        self,
        values,
        mode=AdamMode.Adam,
        weight_decay_mode=WeightDecayMode.Decay,
        accum_type=DataType.UNDEFINED,
        accl1_type=DataType.FLOAT,
        accl2_type=DataType.FLOAT,
        clip_norm_settings=(),
    ):
        super().__init__(values, clip_norm_settings, mode, weight_decay_mode, accl1_type, accl2_type)

    def _state(self, name, w):
        first, second = (
            np.zeros(w.shape, np.float32 if kind == DataType.FLOAT else np.float16) for kind in self._kind[3:]
        )
        return {"Accl1___": first, "Accl2___": second, "Step___": np.zeros((), np.float32)}

    def _update(self, name, w, g, state):
        own, coupled, step = (
            self._of(name),
            self._kind[2] == WeightDecayMode.L2Regularization,
            float(state["Step___"]) + 1,
        )
        g = g + own["weightDecay"] * coupled * w
        m = own["beta1"] * state["Accl1___"] + (1 - own["beta1"]) * g
        v = own["beta2"] * state["Accl2___"] + (1 - own["beta2"]) * g * g
        x = m / (1 - own["beta1"] ** step) / (np.sqrt(v / (1 - own["beta2"] ** step)) + own["eps"])
        x = x + own["weightDecay"] * (not coupled) * w
        norms = min(np.linalg.norm(w), own["maxWeightNorm"]), np.linalg.norm(x)
        trust = norms[0] / norms[1] if self._kind[1] == AdamMode.Lamb and all(norms) else 1
        return w - own["learningRate"] * trust * x, {"Accl1___": m, "Accl2___": v, "Step___": np.float32(step)}
