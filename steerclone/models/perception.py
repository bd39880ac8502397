"""Wayve's perception (Hawke et al. 2020): the encoder's latent decodes to segmentation, depth and optical flow.

The paper takes optical flow from a separate network. Here the encoder infers it from two frames.
"""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from steerclone.core.arrays import FloatArray, Tensor
from steerclone.core.semantics import PerceptionOutput, SemanticClass
from steerclone.datasets.ground_truth import DEPTH_STEPS_PER_M, FAR_M, FLOW_STEPS_PER_PX
from steerclone.model_io.attachments import Attachment
from steerclone.model_io.checkpoint import read_checkpoint
from steerclone.model_io.graph import extract_subgraph
from steerclone.model_io.keras_bridge import from_keras
from steerclone.model_io.shipped import resolve_weights_alias
from steerclone.models.encoder import LATENT_LAYER
from steerclone.models.interfaces import BuildContext
from steerclone.models.registry import register_head
from steerclone.models.weight_transfer import copy_weights
from steerclone.utils.errors import UserError

if TYPE_CHECKING:
    from steerclone.datasets.dataset import Dataset
    from steerclone.datasets.sampler import SampleBatch

logger = logging.getLogger(__name__)

DEPTH_SCALE_M = 10.0
MIN_DEPTH_M = 0.5
FLOW_SCALE_PX = 10.0
LOSS_WEIGHT = 0.25
FLOW_LOSS_WEIGHT = 0.3
#: Sampled anew for each batch. A loss over every pixel would cost more than the whole encoder.
LOSS_PIXEL_COUNT = 1600
#: While the model learns to drive, the decoder is only auxiliary, and it costs three times as much as the rest.
DECODER_PERIOD_STEPS = 4

#: Thin and rare classes could otherwise be omitted at little cost.
_RARE_CLASS_WEIGHTS = {
    SemanticClass.MARKING: 2.5,
    SemanticClass.BARRIER: 2.5,
    SemanticClass.VEHICLE: 2.0,
    SemanticClass.PERSON: 5.0,
    SemanticClass.SIGNAL: 4.0,
}
_CLASS_WEIGHTS = np.array([_RARE_CLASS_WEIGHTS.get(member, 1.0) for member in SemanticClass], np.float32)


@register_head("views")
class PerceptionHead:
    """For each pixel of the input crop: the logit of each class, the log of the depth, and the flow right and down."""

    needs_ground_truth = True

    def validate_dataset(self, dataset: Dataset) -> None:
        if not dataset.has_ground_truth:
            raise UserError("--decoders needs per-pixel ground truth: record with simulate.py record --truth.")

    def build_output(self, features: Tensor, context: BuildContext) -> Tensor:
        from steerclone.backend import keras

        layers = [
            keras.layers.Conv2DTranspose(64, 4, strides=2, padding="same", activation="relu"),
            keras.layers.Conv2D(96, 1, activation="relu"),
            keras.layers.Conv2DTranspose(len(SemanticClass) + 3, 4, strides=4, padding="same", name="views"),
        ]
        output = context.feature_maps[LATENT_LAYER]
        for layer in layers:
            output = layer(output)
        if context.weights:  # the encoder's latent suits only the decoder that it was trained with
            decoder = read_checkpoint(resolve_weights_alias(context.weights)).attachments.get("views")
            if decoder:
                copy_weights(layers, decoder.graph.layers, context.weights)
            else:
                logger.info(f"{context.weights} has no decoder, so the new model's starts from random weights.")
        return output

    def make_targets(self, batch: SampleBatch) -> dict[str, Any]:
        if batch.ground_truth is None:
            return {}
        batch_size = len(batch.rows)
        pixels = batch.ground_truth.reshape(batch_size, -1, batch.ground_truth.shape[-1])
        rng = np.random.default_rng(batch.rows)
        indices = np.sort(rng.choice(pixels.shape[1], LOSS_PIXEL_COUNT, replace=False)).astype(np.int32)
        return {"pixels": pixels[:, indices], "indices": np.tile(indices, (batch_size, 1))}

    def compute_loss(self, output: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        from steerclone.backend import ops

        if not targets:  # the compiled step then omits the decoder, because nothing reads `output`
            return ops.zeros(output.shape[0])
        flattened = ops.reshape(output, (-1, output.shape[1] * output.shape[2], output.shape[3]))
        predicted = ops.take(flattened, targets["indices"][0], axis=1)
        expected = ops.cast(targets["pixels"], "float32")

        one_hot = ops.cast(expected[..., :1] == np.arange(len(SemanticClass), dtype=np.float32), "float32")
        class_loss = -ops.sum(one_hot * _CLASS_WEIGHTS * ops.log_softmax(predicted[..., :-3]), axis=-1)
        depth_m = ops.clip(expected[..., 1] / DEPTH_STEPS_PER_M, MIN_DEPTH_M, FAR_M)
        is_finite = ops.cast(depth_m < FAR_M, "float32")
        depth_loss = ops.abs(predicted[..., -3] - ops.log(depth_m / DEPTH_SCALE_M)) * is_finite
        flow = expected[..., 2:] / (FLOW_STEPS_PER_PX * FLOW_SCALE_PX)
        flow_loss = ops.sum(ops.abs(predicted[..., -2:] - flow), axis=-1)

        is_known = ops.cast(expected[..., 0] >= 0, "float32")  # the class is -1 in a warped sample
        return LOSS_WEIGHT * ops.mean(is_known * (class_loss + depth_loss + FLOW_LOSS_WEIGHT * flow_loss), axis=1)

    def extract_attachment(self, model: Any, output_name: str) -> Attachment:
        latent_shape = model.get_layer(LATENT_LAYER).output.shape[1:]
        return Attachment(extract_subgraph(from_keras(model), {LATENT_LAYER: latent_shape}, [output_name]))


def decode_perception(output: FloatArray) -> PerceptionOutput:
    """Convert one (height, width, channels) output of `PerceptionHead` to classes, meters and pixels."""
    depth_m = DEPTH_SCALE_M * np.exp(output[..., -3].clip(-5, 5))
    logits = output[..., :-3] - np.log(_CLASS_WEIGHTS)  # undoes the class weights, which would enlarge rare classes
    return PerceptionOutput(logits.argmax(axis=-1), depth_m, FLOW_SCALE_PX * output[..., -2:])
