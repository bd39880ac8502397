"""Assembles a backbone, inputs and heads into one Keras model that takes raw frames."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from steerclone.core.arrays import Tensor
from steerclone.core.warp import InputCrop
from steerclone.model_io.graph import InvalidModelError, Shape
from steerclone.model_io.keras_bridge import from_keras, unwrap_singleton
from steerclone.models.config import ModelConfig
from steerclone.models.interfaces import BuildContext, BuildHeadLayers, DetachedHead, Head, Input
from steerclone.models.registry import BACKBONES
from steerclone.utils.errors import UserError


@dataclass(frozen=True)
class PreprocessingLayers:
    """The layers in front of every backbone. `preprocess.py` defines them."""

    #: Takes the crop, the frame's shape and a suffix for layer names. Returns layers from "crop" to "shrink".
    build_crop_layers: Callable[[InputCrop, Shape, str], list[Any]]
    color_layers: Mapping[str, Callable[[], list[Any]]]  #: by `Backbone.color`


@dataclass(frozen=True)
class Network:
    """A Keras model with its detached heads still on it."""

    model: Any
    vector_inputs: Sequence[Input]  #: in the order of `model.inputs`, after the images
    heads: Sequence[Head]  #: in the order of `model.outputs`
    driving_inputs: dict[str, Shape]  #: the tensors that are the inputs once the detached heads are removed


def get_layer_suffix(image_name: str) -> str:
    """Return what follows "frame", "crop" and "shrink" in the names of an image input's first layers."""
    return "" if image_name == "frame" else f"_{image_name}"


def build_network(
    backbone_name: str,
    config: ModelConfig,
    preprocessing: PreprocessingLayers,
    build_head_layers: BuildHeadLayers,
    *,
    crop: InputCrop,
    frame_shape: Shape,
    dropout: float,
    weights: str | None = None,
    keeps_steering: bool = False,
) -> Network:
    """Build a network, with the backbone's pretrained `weights` if they are named.

    Layers are created in a fixed order, because each one consumes the random seed.
    """
    from steerclone.backend import keras

    backbone = BACKBONES.get_entry(backbone_name)
    frames = []
    images = {}
    for name in ("frame", *(image_input.name for image_input in config.create_image_inputs())):
        frames.append(keras.Input(frame_shape, name=f"frame{get_layer_suffix(name)}"))
        images[name] = frames[-1]
        for layer in preprocessing.build_crop_layers(crop, frame_shape, get_layer_suffix(name)):
            images[name] = layer(images[name])

    layers = [*preprocessing.color_layers[backbone.color](), *backbone.build_layers(dropout)]
    image_features, feature_maps = _apply_backbone(layers, images)
    if weights and backbone.pretrained_weights:
        backbone.pretrained_weights.load_weights(layers, weights)
    if len(image_features.shape) != 2:
        raise UserError(f"the backbone {backbone_name!r} gives shape {image_features.shape}. End it with Flatten.")

    vector_inputs = config.create_inputs()
    tensors = {component.name: keras.Input(component.shape, name=component.name) for component in vector_inputs}
    input_features = dict(tensors)
    for component in vector_inputs:
        if hasattr(component, "build_features"):
            input_features[component.name] = component.build_features(tensors[component.name], image_features)
    context = BuildContext(
        image_features,
        feature_maps,
        dict(input_features),
        build_head_layers,
        backbone.head_units,
        backbone.head_activation,
        config.command,
        weights,
        keeps_steering,
    )
    heads = config.create_heads()
    outputs = _build_outputs(heads, context)

    # An input that a detached head has replaced is computed inside the network, until that head is removed.
    fed_inputs = [
        (component, tensors[component.name])
        for component in vector_inputs
        if context.inputs[component.name] is input_features[component.name]
    ]
    fed_inputs += context.training_inputs
    model = keras.Model(
        unwrap_singleton([*frames, *(tensor for _, tensor in fed_inputs)]),
        unwrap_singleton(outputs),
        name=backbone_name.replace("-", "_"),
    )
    validate_stock_layers(model)
    driving_inputs = {tensor.name: tensor.shape[1:] for tensor in (*frames, *tensors.values())}
    return Network(model, [component for component, _ in fed_inputs], heads, driving_inputs)


def validate_stock_layers(model: Any) -> None:
    """Raise UserError, before any training, if the saved `model` would need Python code to load."""
    from steerclone.backend import keras

    remedy = 'Use only layers from keras.layers other than Lambda, such as Activation("tanh") or Rescaling.'
    for layer in model.layers:
        if isinstance(layer, keras.layers.Lambda):
            raise UserError(
                f"the network has a Lambda layer, {layer.name!r}, and a model file stores no code. {remedy}"
            )
    try:
        from_keras(model)
    except InvalidModelError as error:
        raise UserError(f"the network {error}. A keras.ops call counts as a custom layer. {remedy}") from None


def _apply_backbone(layers: Sequence[Any], images: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """Apply the same layers to each camera. Returns their joined features, and the center camera's feature maps."""
    from steerclone.backend import keras

    camera_features = []
    feature_maps: dict[str, Tensor] = {}
    for camera in ("frame", "left", "right"):
        if camera not in images:
            continue
        features = images[camera]
        if "earlier" in images:  # only the center camera has a previous frame, so a side camera repeats its own
            features = keras.layers.Concatenate()([features, images["earlier" if camera == "frame" else camera]])
        for layer in layers:
            features = layer(features)
            feature_maps.setdefault(layer.name, features)
        camera_features.append(features)
    return _concatenate(camera_features), feature_maps


def _build_outputs(heads: Sequence[Head], context: BuildContext) -> list[Tensor]:
    detached_outputs = [
        head.build_output(context.image_features, context) for head in heads if isinstance(head, DetachedHead)
    ]
    is_branched = context.command_mode == "branched"  # the command then selects a branch, and is not a feature
    vectors = [tensor for name, tensor in context.inputs.items() if not (name == "command" and is_branched)]
    features = _concatenate([context.image_features, *vectors])
    outputs = [head.build_output(features, context) for head in heads if not isinstance(head, DetachedHead)]
    return [*outputs, *detached_outputs]


def _concatenate(tensors: list[Tensor]) -> Tensor:
    from steerclone.backend import keras

    return keras.layers.Concatenate()(tensors) if len(tensors) > 1 else tensors[0]
