"""How a model is run: the hardware, the shape of a batch, and the optimizer."""

from dataclasses import dataclass

from briskbert.config.ipu import PlacementOptions, PopartOptions
from briskbert.config.sections import DeviceOptions, OptimizerOptions


@dataclass(frozen=True)
class IpuSettings:
    """For the PopART back end alone."""

    placement: PlacementOptions
    popart: PopartOptions
    synthetic_data: bool
    validates: bool
    waives_optimizer_state: bool  # whether it may be lost
    picks_loss_scale: bool
    fills_short_steps: bool  # of inference, with empty batches, so that a pipeline can run them
    matmul_chip: str | None  # whose tiles `max_matmul_memory` is stated for, if not the run's own


@dataclass(frozen=True)
class Runtime:
    hardware: DeviceOptions
    optim: OptimizerOptions
    ipu: IpuSettings
    trains: bool
    seed: int
    batch_size: int
    accumulation: int  # 1 in inference
    replicas: int
    batches_per_step: int
    sequence_length: int
    mask_tokens: int  # the most in a sequence
    low_latency: bool
    recomputes: bool
    shards_optimizer: bool
    profiles: bool

    @property
    def update_size(self) -> int:
        return self.batch_size * self.accumulation * self.replicas
