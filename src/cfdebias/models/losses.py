"""The training losses. Each maps a `Prediction` to one loss per example, computed in log space.

A loss's other arguments are its `params` in the settings. The workflow hashes each loss's code, so
an edit retrains its runs; see `RELEASED_LOSSES` in `experiment/keys.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cfdebias.core.errors import InputError


@dataclass(frozen=True)
class Prediction:
    """The batch that a loss receives. Users' losses receive it too, so no field is ever removed."""

    log_main: Tensor  # log Pm, [examples, classes]
    gold: Tensor  # class indices, [examples]
    log_bias: Tensor  # log Pb, [examples, classes]
    log_teacher: Tensor  # the baseline's log-probabilities, for losses that use a teacher
    gate: Tensor  # a learned linear function of the hidden vector, [examples, 1]
    _groups: tuple[Tensor, Tensor] | None = None

    @property
    def group(self) -> Tensor:
        """Each example's group, as an index into `group_sizes`, [examples]."""
        return self._require_groups()[0]

    @property
    def group_sizes(self) -> Tensor:
        """The number of training examples in each group, [groups]."""
        return self._require_groups()[1]

    def _require_groups(self) -> tuple[Tensor, Tensor]:
        if self._groups is None:
            raise InputError(
                "This loss reads batch.group. Set uses_groups: true in its entry under losses."
            )
        return self._groups


Loss = Callable[[Prediction], Tensor]


def _select_gold(values: Tensor, batch: Prediction) -> Tensor:
    return values.gather(1, batch.gold[:, None]).squeeze(1)


def _compute_bias_error(batch: Prediction) -> Tensor:
    """Compute 1 − Pb[y], the bias model's probability of the wrong classes."""
    return -_select_gold(batch.log_bias, batch).expm1()


def cross_entropy(batch: Prediction) -> Tensor:
    """Compute −log Pm[y] for each example of `batch`."""
    return -_select_gold(batch.log_main, batch)


def inverse_probability_weighting(batch: Prediction) -> Tensor:
    """Weight the cross-entropy of each example of `batch` by 1 / Pb[y]."""
    return cross_entropy(batch) * (-_select_gold(batch.log_bias, batch)).exp()


def product_of_experts(batch: Prediction) -> Tensor:
    """Compute the cross-entropy of the normalized product of Pm and Pb (Eq. 17)."""
    return -_select_gold((batch.log_main + batch.log_bias).log_softmax(1), batch)


def confidence_regularisation(batch: Prediction) -> Tensor:
    """Distill the teacher, with targets smoothed in proportion to Pb[y] (Eq. 18)."""
    target = (_compute_bias_error(batch)[:, None] * batch.log_teacher).softmax(1)
    return -(target * batch.log_main).sum(1)


def clark_reweighting(batch: Prediction) -> Tensor:
    """Weight the cross-entropy by 1 − Pb[y], without normalizing the weights (as in Table 5)."""
    return _compute_bias_error(batch) * cross_entropy(batch)


def debiased_focal_loss(batch: Prediction, gamma: float = 2) -> Tensor:
    """Weight the cross-entropy by 1 − Pb[y], raised to the power `gamma`."""
    return _compute_bias_error(batch) ** gamma * cross_entropy(batch)


def learned_mixin(batch: Prediction, entropy_weight: float = 0.03) -> Tensor:
    """Compute learned-mixin + H (Clark et al., 2019).

    A learned gate scales log Pb, and `entropy_weight` penalizes the entropy of the scaled bias.
    """
    gated_log_bias = F.softplus(batch.gate) * batch.log_bias
    log_gated_probs = gated_log_bias.log_softmax(1)
    entropy = -(log_gated_probs.exp() * log_gated_probs).sum(1)
    return (
        -_select_gold((batch.log_main + gated_log_bias).log_softmax(1), batch)
        + entropy_weight * entropy
    )


class GroupDRO:
    """Weights each group's mean loss by q, which grows on the worst groups (Sagawa et al., 2020).

    q is updated in place and no shape depends on the batch, so a CUDA graph can replay a step.

    Args:
        step_size: Step size of the exponentiated gradient update of q.
        adjustment: Added to each group's loss in that update, divided by the root of its size.
    """

    def __init__(self, step_size: float = 0.01, adjustment: float = 0) -> None:
        self.step_size, self.adjustment = step_size, adjustment
        self.log_q: Tensor | None = None

    def __call__(self, batch: Prediction) -> Tensor:
        example_losses = cross_entropy(batch)
        membership = batch.group[:, None] == torch.arange(
            len(batch.group_sizes), device=example_losses.device
        )
        counts = membership.sum(0).clamp(min=1)
        means = (membership * example_losses.detach()[:, None]).sum(0) / counts
        self.log_q = (
            torch.zeros_like(means) if self.log_q is None else self.log_q.to(example_losses.device)
        )
        updated_log_q = self.log_q + self.step_size * (
            means + self.adjustment / batch.group_sizes.sqrt()
        )
        self.log_q.copy_(updated_log_q.log_softmax(0))
        return len(example_losses) * (self.log_q.exp() / counts)[batch.group] * example_losses

    def state_dict(self) -> dict[str, Any]:
        """Return the group weights, for a checkpoint."""
        return {"log_q": self.log_q}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the group weights from `state`."""
        self.log_q = state["log_q"]
