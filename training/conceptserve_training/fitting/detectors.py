"""A linear detector of each kind of defect, learned from the labels of whole images.

This is multiple-instance learning. An image's score for a kind is that of its best patch. For its
own kind the most unusual patches count too, so that learning starts from the defect.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_STEPS, _RATE, _DECAY = 80, 0.02, 0.03
_SCALE = 15.0  # of a score, since patches have unit length
_SEEDS = 4  # an image's most unusual patches
_TRUST = 0.6  # in the best patch, as against those


@torch.enable_grad()
def fit_detectors(patches: Tensor, labels: Tensor, weights: Tensor, kinds: int) -> Tensor:
    """Returns kinds × width. A label of `kinds` means that the image has no defect.

    `patches` is images × candidates × width, of unit length and with the most unusual first.
    """
    detectors = patches.new_zeros(kinds, patches.shape[2], requires_grad=True)
    bias = patches.new_zeros(kinds, requires_grad=True)
    is_own = labels[:, None] == torch.arange(kinds, device=labels.device)
    optimizer = torch.optim.Adam([detectors], _RATE)
    optimizer.add_param_group({"params": [bias], "lr": 5 * _RATE})
    for step in range(_STEPS):
        scores = _SCALE * patches @ detectors.T
        best, seeds = scores.amax(1), scores[:, :_SEEDS].mean(1)
        own = seeds.lerp(best, _TRUST * min(2 * step / _STEPS, 1))
        logits = F.pad(own.where(is_own, best) + bias, (0, 1))
        losses = F.cross_entropy(logits, labels, reduction="none")
        optimizer.zero_grad()
        ((weights * losses).mean() + _DECAY * detectors.square().sum()).backward()
        optimizer.step()
    return detectors.detach()
