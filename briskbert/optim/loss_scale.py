"""Dynamic loss scaling for fp16 (Micikevicius et al., 2018): as high as the gradients bear, so that few underflow."""

from dataclasses import dataclass

_GROWTH_INTERVAL = 2000
_LEAST, _MOST = 2.0**-16, 2.0**32  # below 1, for a loss that is a sum


@dataclass
class LossScale:
    value: float = 2.0**16
    finite_in_a_row: int = 0

    def lower(self) -> bool:
        """After an overflow. False if no lower scale is left to try."""
        before, self.value, self.finite_in_a_row = self.value, max(_LEAST, self.value / 2), 0
        return self.value < before

    def confirm(self) -> None:
        self.finite_in_a_row = (self.finite_in_a_row + 1) % _GROWTH_INTERVAL
        if not self.finite_in_a_row:
            self.value = min(_MOST, 2 * self.value)
