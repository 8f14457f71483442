"""Half-octaves of position, over which a baseline is pooled."""

import torch
from torch import Tensor


def position_bands(context: int, device: torch.device | None = None) -> Tensor:
    """[T, bands], float64: 1 where a position lies in a band. The first four have one each."""
    positions = torch.arange(context, dtype=torch.float64)
    band = torch.where(positions < 4, positions, (2 * positions.log2()).floor()).long()
    return torch.nn.functional.one_hot(band).to(device, torch.float64)


def band_places(context: int) -> Tensor:
    """[bands], the mean logarithm of each band's positions."""
    bands = position_bands(context)
    return _log_positions(context) @ bands / bands.sum(0)


def _log_positions(context: int) -> Tensor:
    return torch.arange(context, dtype=torch.float64).clamp_min(0.5).log()


def by_position(means: Tensor, context: int) -> Tensor:
    """A smooth curve with the given mean over each band, [..., bands] -> [..., T].

    Within a band it is a power of the position. The power is the gentler of those that lead to the
    two neighbouring bands, and 0 at a peak or a trough, so noise is not magnified.

    Args:
        means: [..., bands], none negative.
        context: T.
    """
    bands = position_bands(context, means.device)
    if bands.shape[1] <= 4:
        return means @ bands.T
    places = _log_positions(context).to(bands)
    slopes = (means.log().diff() / band_places(context).to(bands).diff()).nan_to_num(0, 0, 0)
    below = torch.cat([slopes[..., :1], slopes], dim=-1)
    above = torch.cat([slopes, slopes[..., -2:-1]], dim=-1)
    power = torch.where(below.abs() < above.abs(), below, above) * (below * above > 0)
    shape = (power.clamp(-4, 4) @ bands.T * places).exp()
    return shape * ((means * bands.sum(0) / (shape @ bands)) @ bands.T)
