"""A model's inputs and heads, as the names that its file stores."""

from dataclasses import dataclass
from typing import Annotated, Any

from steerclone.model_io.checkpoint import Checkpoint, wrap_model_errors
from steerclone.models import (  # noqa: F401 (importing a method registers its components)
    affordances,
    backbones,
    conditional,
    cvae,
    desire,
    encoder,
    generalist,
    lane_tracking,
    longitudinal,
    mixture,
    perception,
    recurrent,
    resnet,
    speed,
    steering,
)
from steerclone.models.image_inputs import ImageInput, PreviousFrameInput, SideCameraInput
from steerclone.models.interfaces import ControlHead, DetachedHead, Head, Input
from steerclone.models.registry import HEADS, INPUTS
from steerclone.utils.errors import UserError
from steerclone.utils.schema import Key, get_keys, read_stored_fields, to_stored

COMMAND_MODES = ("none", "input", "branched", "layers")
PEDAL_MODES = ("none", "separate", "combined", "speed", "race", "plan", "throttle")
SPEED_INPUT_PEDAL_MODES = ("separate", "combined")  #: these take the speed as an input
#: The built-in components that are selected by other fields of `ModelConfig`, and not by name
OPTION_COMPONENTS = frozenset(
    {"steering", "mixture", "changing", "speed_guess", "auxiliary", "posterior", "views", "command", "desire", "style"}
    | {"state", "next_state", "lane_offset", "next_lane_offset", "speed-embedded", "speed-dropout"}
    | {f"pedals-{mode}" for mode in PEDAL_MODES}
)
#: These metadata keys are omitted when empty or false, so that release 0.1.0 can read the file.
_OPTIONAL_KEYS = ("recurrent", "lane_tracking", "speed_dropout", "inputs", "heads", "control_heads")


@dataclass(frozen=True)
class ModelConfig:
    """The fields are documented in `TrainConfig`. With the defaults, the model takes one frame and only steers.

    The order of the inputs and of the heads below is that of the tensors in a model file, so it must not change.
    """

    command: Annotated[str, Key("command")] = "none"
    mixture: Annotated[bool, Key("mixture")] = False
    desire: Annotated[bool, Key("desire")] = False
    pedals: Annotated[str, Key("pedals")] = "none"
    speed_head: Annotated[bool, Key("speed_head")] = False
    history: Annotated[bool, Key("history")] = False
    auxiliary: Annotated[bool, Key("auxiliary")] = False
    sides: Annotated[bool, Key("sides")] = False
    decoders: Annotated[bool, Key("decoders")] = False
    cvae: Annotated[bool, Key("cvae")] = False
    recurrent: Annotated[bool, Key("recurrent")] = False
    lane_tracking: Annotated[bool, Key("lane_tracking")] = False
    speed_dropout: Annotated[bool, Key("speed_dropout")] = False
    inputs: Annotated[tuple[str, ...], Key("inputs")] = ()
    heads: Annotated[tuple[str, ...], Key("heads")] = ()

    @property
    def takes_speed(self) -> bool:
        return self.pedals in SPEED_INPUT_PEDAL_MODES or (self.pedals == "none" and self.command != "none")

    @property
    def input_names(self) -> list[str]:
        return ["frame", *(component.name for component in self.create_extra_inputs())]

    @property
    def output_names(self) -> list[str]:
        """Those of the saved network. A head whose plugin is not loaded is included."""
        head_classes = {name: HEADS.get(name) for name in self._list_head_names()}
        names = [
            head_class.name if head_class else name
            for name, head_class in head_classes.items()
            if not hasattr(head_class, "extract_attachment")
        ]
        return list(dict.fromkeys(names))

    def create_extra_inputs(self) -> list[ImageInput | Input]:
        """Return every input that follows the center frame."""
        return [*self.create_image_inputs(), *self.create_inputs()]

    def create_image_inputs(self) -> list[ImageInput]:
        """Return the image inputs that follow the center frame."""
        image_inputs: list[ImageInput] = []
        if self.history:
            image_inputs.append(PreviousFrameInput())
        if self.sides:
            image_inputs += [SideCameraInput("left"), SideCameraInput("right")]
        return image_inputs

    def create_inputs(self) -> list[Input]:
        """Return the vector inputs, which follow the images. Raises UserError if one is not registered."""
        pedal_speed_name = "speed-dropout" if self.speed_dropout else "speed-embedded"
        is_enabled = {
            "speed" if self.pedals == "none" else pedal_speed_name: self.takes_speed,
            "command": self.command != "none",
            "desire": self.desire and not self.lane_tracking,
            "lane_offset": self.lane_tracking,
            "style": self.cvae,
            "state": self.recurrent,
        }
        names = [name for name in is_enabled if is_enabled[name]]
        inputs: dict[str, Input] = {}
        for name in (*names, *self.inputs):
            component = INPUTS.get_entry(name)()
            inputs.setdefault(component.name, component)
        return list(inputs.values())

    def create_heads(self) -> list[Head]:
        """Return every head, with the steering first and detached heads last. Raises UserError for an unknown one."""
        heads: dict[str, Head] = {}
        for name in self._list_head_names():
            head = HEADS.get_entry(name)()
            if head.name in heads and not isinstance(head, ControlHead):
                raise UserError(f"the head {name!r} replaces {head.name!r}, so it needs an update_prediction method.")
            heads[head.name] = head
        return sorted(heads.values(), key=lambda head: isinstance(head, DetachedHead))

    def create_control_heads(self) -> dict[int, ControlHead]:
        """Return the heads that affect driving, by the index of their output."""
        heads = [HEADS[name]() for name in self._list_head_names() if name in HEADS]
        return {self.output_names.index(head.name): head for head in heads if isinstance(head, ControlHead)}

    def to_metadata(self) -> dict[str, Any]:
        """Return the `method` object of a model file."""
        control_heads = [name for name in self.heads if hasattr(HEADS.get(name), "update_prediction")]
        stored = to_stored(self) | {"control_heads": control_heads}
        return {key: value for key, value in stored.items() if value or key not in _OPTIONAL_KEYS}

    def _list_head_names(self) -> list[str]:
        is_enabled = {
            "steering": True,
            "mixture": self.mixture,
            f"pedals-{self.pedals}": self.pedals != "none",
            "changing": self.desire and not self.lane_tracking,
            "next_lane_offset": self.lane_tracking,
            "speed_guess": self.speed_head,
            "auxiliary": self.auxiliary,
            "next_state": self.recurrent,
            "posterior": self.cvae,
            "views": self.decoders,
        }
        return list(dict.fromkeys([*(name for name in is_enabled if is_enabled[name]), *self.heads]))


def read_model_config(checkpoint: Checkpoint) -> ModelConfig:
    """Return the config in a model file. A third-party file has the default one.

    Raises:
        UserError: Driving needs a component that is not registered. An unknown training-only head is allowed.
    """
    with wrap_model_errors(checkpoint.path):
        stored = dict(checkpoint.metadata.get("method", {}))
        known_keys = {*get_keys(ModelConfig).values(), *_OPTIONAL_KEYS}
        for key, value in stored.items():
            if key not in known_keys and value not in (False, "none"):  # from an edited copy of steerclone
                raise UserError(f"{checkpoint.path} uses the method {key!r:.40}, which this steerclone does not have.")
        for key, type_name, registry in (("inputs", "input", INPUTS), ("control_heads", "control head", HEADS)):
            for name in stored.get(key, ()):
                if name not in registry or (registry is HEADS and not hasattr(HEADS[name], "update_prediction")):
                    raise UserError(
                        f"{checkpoint.path} needs the {type_name} {name!r:.40}. Pass its Python file as --plugin."
                    )
        fields = read_stored_fields(ModelConfig, stored)
        for name in ("inputs", "heads"):
            fields[name] = tuple(fields.get(name, ()))
        config = ModelConfig(**fields)
        if config.pedals not in PEDAL_MODES:
            raise UserError(f"{checkpoint.path} has pedals={config.pedals!r:.40}, which this steerclone does not have.")
        return config
