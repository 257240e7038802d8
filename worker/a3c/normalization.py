"""Running statistics, kept in buffers so that the server shares and saves them with the weights."""

import torch
from torch import Tensor, nn

from hogwild.worker.a3c.notices import Notices
from hogwild.worker.a3c.spaces import LARGEST, Part

_LIMIT = 10.0
_FAR = 1000.0  # spreads from the mean, beyond which a reading may be a glitch
_PATIENCE = 4  # updates in a row that tell a new scale from a glitch
_SAFE = 1e15  # a batch of these can be squared and summed in float32
# The variance of an element that has had no usable reading. An infinity there then reads as 1, and saturates nothing.
_UNSEEN = LARGEST**2


class RunningMoments(nn.Module):
    """The mean and variance of each element, over the readings given to `update`, less NaNs and infinities."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...], least_spread: float = 1e-4) -> None:
        super().__init__()
        self.least_variance = least_spread**2
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self._dwarfed_for = torch.zeros(shape, dtype=torch.int64)  # this worker's own, so not a buffer

    def update(self, batch: Tensor) -> None:
        if not len(batch):
            return
        if self._is_ordinary(max(batch.max().item(), -batch.min().item())):
            self._dwarfed_for.zero_()
            mean = batch.mean(0)
            self._merge(len(batch), mean, (batch - mean).square().mean(0))
        else:
            self._update_with_care(batch.double())

    def standardize(self, values: Tensor) -> Tensor:
        """A NaN reads as the mean."""
        return self.rescale(values - self.mean).nan_to_num_(0.0)

    def rescale(self, values: Tensor) -> Tensor:
        return (values * (self.variance + self.least_variance).rsqrt()).clamp_(-_LIMIT, _LIMIT)

    def _is_ordinary(self, largest: float) -> bool:
        return largest < _SAFE and self.variance.max().item() <= _FAR**2

    def _size_of(self, readings: Tensor) -> Tensor:
        return readings.nan_to_num(0.0).abs().amax(0)

    def _sifted(self, readings: Tensor, afresh: Tensor) -> tuple[Tensor, Tensor]:
        """The readings to keep, and the elements whose statistics start afresh from them."""
        return readings, afresh

    def _merge(self, size: int, mean: Tensor, variance: Tensor) -> None:
        self.count += size
        share = size / int(self.count)
        shift = mean - self.mean
        self.variance.mul_(1 - share).add_(variance + (1 - share) * shift.square(), alpha=share)
        self.mean.add_(shift, alpha=share)

    def _update_with_care(self, batch: Tensor) -> None:
        readings = batch.where(batch.abs() < LARGEST, torch.nan)  # from here on, a NaN is a reading left out
        unseen = (self.variance >= _UNSEEN) | (self.count == 0)
        readings, afresh = self._sifted(readings, unseen | self._is_outdated(readings))
        mean, variance = _moments(readings)
        seen = ~mean.isnan()
        if seen.any():
            self._merge(len(batch), mean.where(seen, self.mean), variance.where(seen, self.variance))
        self.mean.copy_(mean.where(afresh & seen, self.mean))
        self.variance.copy_(variance.where(afresh & seen, self.variance).masked_fill(unseen & ~seen, _UNSEEN))

    def _is_outdated(self, readings: Tensor) -> Tensor:
        """A glitch that got in, or a scale that has gone, leaves a spread beside which the readings look alike."""
        negligible = self.variance.sqrt() / _FAR
        if not (negligible > 1).any():
            self._dwarfed_for.zero_()
        else:
            _, lost_variance = _moments(readings.where(readings.abs() < negligible, torch.nan))
            dwarfed = self._size_of(readings).clamp(min=1) < negligible
            self._dwarfed_for = (self._dwarfed_for + (lost_variance > 0)) * dwarfed
        return self._dwarfed_for >= _PATIENCE


class SensorMoments(RunningMoments):
    """Also leaves out glitches, any one of which would flatten the ordinary readings for the rest of the run."""

    def __init__(self, part: Part) -> None:
        # Pixel by pixel, this removes a still background and makes small moving things stand out.
        super().__init__(part.shape, least_spread=0.01 if part.is_bytes else 1e-4)
        self._label, self._expected = part.label, max(_FAR, part.largest_bound)
        self._moved_for = torch.zeros(part.shape, dtype=torch.int64)
        self._notices = Notices()

    def _is_ordinary(self, largest: float) -> bool:
        if largest <= self._expected and super()._is_ordinary(largest):
            self._moved_for.zero_()
            return True
        return False

    def _size_of(self, readings: Tensor) -> Tensor:
        return _median_of_distinct(readings.abs())

    def _sifted(self, readings: Tensor, afresh: Tensor) -> tuple[Tensor, Tensor]:
        distances = (readings - self.mean).abs()
        # At least 1, or a switch that has been off so far could never come on.
        reach = _FAR * self.variance.sqrt().clamp(min=1)
        surprising = readings.abs() > self._expected
        if not (surprising & (afresh | (distances > reach))).any():
            self._moved_for.zero_()
            return readings, afresh

        self._moved_for = (self._moved_for + 1) * (_median_of_distinct(distances) > reach)
        afresh = afresh | (self._moved_for >= _PATIENCE)
        # With no statistics to go by, the batch is measured against itself.
        middle = readings.where(readings.abs() == self._size_of(readings), torch.nan).nanmedian(0).values
        within = (readings - middle).abs()
        far = torch.where(afresh, within > _FAR * _median_of_distinct(within).clamp(min=1), distances > reach)
        glitches = surprising & far
        if glitches.any():
            self._notices.once(
                "glitch",
                f"{self._label} held {readings[glitches][0]:.3g}, far outside its usual range. Such readings are left "
                "out of the running statistics unless they become the rule. If they are real, rescale that sensor",
            )
        return readings.masked_fill(glitches, torch.nan), afresh


def without_faults(values: Tensor) -> Tensor:
    """For observations that are not standardised: a NaN or an infinity reads as it would if they were."""
    return values.where(values.abs() < LARGEST, values.clamp(-_LIMIT, _LIMIT).nan_to_num(0.0))


def _moments(readings: Tensor) -> tuple[Tensor, Tensor]:
    mean = readings.nanmean(0)
    return mean, (readings - mean).square().nanmean(0)


def _median_of_distinct(values: Tensor) -> Tensor:
    """Each value counts once, so that neither a common 0 nor a common code for "no reading" sets the scale."""
    ordered = values.sort(0).values
    ordered[1:].masked_fill_(ordered[1:] == ordered[:-1], torch.nan)
    return ordered.nanmedian(0).values
