"""From a model file to a network that can be trained further."""

import logging
from typing import Any

from steerclone.backend import seed_keras
from steerclone.core.rig import Rig
from steerclone.core.warp import InputCrop
from steerclone.model_io.attachments import Attachment, merge_attachments
from steerclone.model_io.checkpoint import Checkpoint, wrap_model_errors
from steerclone.model_io.graph import Shape
from steerclone.model_io.keras_bridge import to_keras
from steerclone.models.build import Network
from steerclone.models.config import ModelConfig
from steerclone.models.interfaces import DetachedHead
from steerclone.utils.errors import UserError

logger = logging.getLogger(__name__)


def find_input_crop(checkpoint: Checkpoint) -> InputCrop | None:
    """Return the crop of a model that begins with the layers of `preprocess.build_crop_layers`, and otherwise None."""
    graph = checkpoint.graph
    layers = {layer.name: layer for layer in graph.layers}
    has_crop_layers = {"crop", "shrink"} <= layers.keys() and layers["crop"].inputs[0] in graph.inputs
    if checkpoint.preprocessing or not has_crop_layers:
        return None
    frame_height, frame_width, _ = checkpoint.input_shape
    (top, bottom_margin), (left_margin, right_margin) = layers["crop"].config["cropping"]
    bottom = frame_height - bottom_margin
    resize_config = layers["shrink"].config
    if "pool_size" in resize_config:
        pool_height, pool_width = resize_config["pool_size"]
        size = ((bottom - top) // pool_height, (frame_width - left_margin - right_margin) // pool_width)
        downscale = 2
    else:
        size = (resize_config["height"], resize_config["width"])
        downscale = layers["downscale"].config["pool_size"][0] if "downscale" in layers else 1
    return InputCrop(top, bottom, *size, downscale, left_margin, right_margin)


def validate_frame_size(checkpoint: Checkpoint, frame_shape: Shape) -> None:
    """Raise UserError if steerclone trained the model on frames of another size. Other models are resized."""
    if checkpoint.metadata and checkpoint.frame_shape != frame_shape:
        expected, actual = (f"{width}x{height}" for height, width, _ in (checkpoint.frame_shape, frame_shape))
        raise UserError(f"{checkpoint.path.name} takes {expected} frames, and the data's are {actual}. Omit --from.")


def report_rig_differences(checkpoint: Checkpoint, rig: Rig) -> None:
    """Warn if the model was trained for another camera or vehicle than `rig`, with which it is now fine-tuned."""
    if "history" not in checkpoint.metadata:  # steerclone did not train it
        return
    camera = checkpoint.camera
    differences = rig.list_differences(Rig(camera, checkpoint.vehicle))
    if bool(rig.camera) != bool(camera):
        differences.append(f"only the {'model' if camera else 'data'}'s camera is known")
    if differences:
        logger.warning(
            f"The data's camera or vehicle differs from that of {checkpoint.path.name}: {'; '.join(differences)}. "
            "The model keeps its crop, and its steering adapts to this data. If it drives badly, train without --from."
        )


def restore_keras_model(checkpoint: Checkpoint, seed: int, attachments: dict[str, Attachment] | None = None) -> Any:
    """Return the checkpoint's network as a Keras model, with `attachments` as extra outputs."""
    with seed_keras(seed), wrap_model_errors(checkpoint.path):
        return to_keras(merge_attachments(checkpoint.graph, attachments or {}))


def restore_network(checkpoint: Checkpoint, config: ModelConfig, seed: int) -> Network:
    """Rebuild a saved network. A detached head is trained further only if it was saved as an attachment."""
    heads = [
        head
        for head in config.create_heads()
        if not isinstance(head, DetachedHead) or head.name in checkpoint.attachments
    ]
    attachments = {head.name: checkpoint.attachments[head.name] for head in heads if isinstance(head, DetachedHead)}
    model = restore_keras_model(checkpoint, seed, attachments)
    return Network(model, config.create_inputs(), heads, dict(checkpoint.graph.inputs))
