"""A mixture-density steering head (Bishop 1994; for driving, Amini et al. 2019).

At a fork, regression averages left and right and hits the divider. A mixture represents both, and the policy commits
to one of them.
"""

from collections.abc import Mapping

import numpy as np

from steerclone.core.arrays import FloatArray, Tensor
from steerclone.core.types import Prediction
from steerclone.models.activations import compute_softmax
from steerclone.models.interfaces import BuildContext, PolicyState
from steerclone.models.registry import register_head
from steerclone.models.steering import SteeringHead

MODE_COUNT = 3
#: Each mode's logit, then its mean, then its log standard deviation. Identical modes would never separate.
INITIAL_OUTPUT = np.concatenate([np.zeros(MODE_COUNT), np.linspace(-0.3, 0.3, MODE_COUNT), np.full(MODE_COUNT, -2.0)])
MIN_STD = 0.02
LOSS_WEIGHT = 0.1  # brings the loss to the scale of the other heads'
MIN_FORK_PROBABILITY = 0.1  # of a mode that is an arm of a fork, and not the tail of the distribution
MIN_FORK_SPREAD = 0.1  # of the steering, between the leftmost and the rightmost arm

_QUANTILE_KEY = "mixture_quantile"


@register_head("mixture")
class MixtureHead(SteeringHead):
    """It keeps the name "steering", so it replaces the default head."""

    def build_output(self, features: Tensor, context: BuildContext) -> Tensor:
        return context.build_conditional_mlp(features, len(INITIAL_OUTPUT), INITIAL_OUTPUT)

    def compute_loss(self, output: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        """The negative log-likelihood, minus its lower bound."""
        from steerclone.backend import ops

        logits, means, log_stds = ops.split(output, 3, axis=1)
        stds = MIN_STD + ops.exp(log_stds)
        z_scores = (targets["steering"][:, None] - means) / stds
        log_likelihoods = ops.log_softmax(logits) - ops.log(stds / MIN_STD) - 0.5 * z_scores**2
        return -LOSS_WEIGHT * ops.logsumexp(log_likelihoods, axis=1)

    def compute_steering(self, output: Tensor) -> Tensor:
        """Return the mean of the most probable mode."""
        from steerclone.backend import ops

        logits, means, _ = ops.split(output, 3, axis=1)
        return ops.take_along_axis(means, ops.argmax(logits, axis=1)[:, None], axis=1)[:, 0]

    def update_prediction(self, output: FloatArray, prediction: Prediction, state: PolicyState) -> None:
        """Steer by the most probable mode, or by one that is sampled from `state.rng`, and keep to it through a fork.

        A mode is remembered as a quantile of the distribution, because its index and its mean both change on the way.
        """
        logits, means, _ = np.split(output, 3)
        order = np.argsort(means)
        probabilities = compute_softmax(logits)[order]
        is_arm = ~(probabilities < MIN_FORK_PROBABILITY)  # NaN is kept, for the policy to report
        means = means[order][is_arm]
        probabilities = probabilities[is_arm] / probabilities[is_arm].sum()
        upper_quantiles = np.cumsum(probabilities)

        quantile = state.memory.pop(_QUANTILE_KEY, None)
        if quantile is None and state.rng:
            quantile = state.rng.random()
        index = np.argmax(probabilities) if quantile is None else np.searchsorted(upper_quantiles[:-1], quantile)
        if np.ptp(means) > MIN_FORK_SPREAD:
            state.memory[_QUANTILE_KEY] = upper_quantiles[index] - probabilities[index] / 2
        prediction.steering = float(means[index])
