"""The methods that `compare.py` compares, and their budgets."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import figures
import probes
from harness import MODELS_DIRECTORY
from matplotlib.figure import Figure


class Variant(NamedTuple):
    options: str = ""  #: they follow `Comparison.common_options`, and override them
    reference: str | None = None  #: the variant that it is paired with. None is the comparison's first.
    uses_dagger: bool = False  #: if true, `options` are all the options of dagger.py, which replaces model.py


@dataclass(frozen=True, kw_only=True)
class Comparison:
    common_options: str  #: of model.py
    variants: dict[str, Variant]  #: by name
    demonstrations: tuple[str, ...]  #: every value of --lessons that a variant uses
    suite: str
    route_count: int  #: per run. The seed selects the routes, so all variants with one seed share them.
    columns: tuple[str, ...]  #: keys of `compare.COLUMNS`
    #: More columns by title. Each is computed from a variant's models, one for each seed.
    probes: dict[str, Callable[[list[Path]], str]] = field(default_factory=dict)
    plot_models: Callable[[figures.ModelPaths], Figure] | None = None


_NO_PULL_AWAY_VARIANT = "No pull-away frames"
_PERCEPTION_VARIANT = "Perception pretraining"
#: At these budgets, a model that starts from the encoder alone fails most routes, whatever its method.
_WEIGHTS_OPTION = f"--weights {shlex.quote(str(MODELS_DIRECTORY / 'town.h5'))}"
_BACKBONE_OPTIONS = f"{_WEIGHTS_OPTION} --freeze-encoder"
#: Round 0 trains on twice these samples, so the total is that of the other variants.
_ROUND_OPTIONS = (
    f"--track town --lessons traffic --pedals combined {_BACKBONE_OPTIONS} --rounds 1 --km 4 -s 21000 --tests 1"
)

COMPARISONS = {
    "junctions": Comparison(
        common_options="--lessons junctions --command branched --augment cil --balance command -t 0.02 -n 2 -s 150000",
        variants={
            "Branched": Variant(),
            "Command input": Variant("--command input"),
            "CVAE": Variant("--command input --cvae", "Command input"),
            "No command": Variant("--command none"),
            "Mixture": Variant("--command none --mixture", "No command"),
            "No noise": Variant("--lessons junctions-clean"),
            "No augmentation": Variant("--augment none"),
        },
        demonstrations=("junctions", "junctions-clean"),
        suite="junctions",
        route_count=42,
        columns=("Wrong turns", "Road departures"),
        probes={"Sampled arms": probes.format_sampled_arms},
        plot_models=figures.plot_fork_trajectories,
    ),
    "braking": Comparison(
        common_options=(
            "--lessons traffic pull-away --net town --command branched --pedals combined --augment town "
            f"--balance brake {_BACKBONE_OPTIONS} -t 0.02 -n 1 -s 64000"
        ),
        variants={
            "Combined": Variant(),
            "Combined, junctions": Variant("--lessons traffic pull-away crossings"),
            "Separate": Variant("--pedals separate"),
            "Separate, junctions": Variant("--pedals separate --lessons traffic pull-away crossings", "Separate"),
            "Separate, unbalanced": Variant("--pedals separate --balance none", "Separate"),
            _NO_PULL_AWAY_VARIANT: Variant("--lessons traffic"),
            "With speed dropout": Variant("--lessons traffic --speed-dropout", _NO_PULL_AWAY_VARIANT),
            "With the speed head": Variant("--lessons traffic --speed-head", _NO_PULL_AWAY_VARIANT),
            "With an on-policy round": Variant(_ROUND_OPTIONS, _NO_PULL_AWAY_VARIANT, uses_dagger=True),
        },
        demonstrations=("traffic", "pull-away", "crossings"),
        suite="traffic",
        route_count=28,
        columns=("Collisions", "Red lights run", "Stalls"),
        probes={"Pulls away": probes.format_pull_away_rate},
        plot_models=figures.plot_accelerations,
    ),
    "wayve": Comparison(
        common_options=(
            f"--lessons urban-small --net wayve --command branched --no-decoders --augment town {_WEIGHTS_OPTION} "
            "-b 128 -t 0.01 -n 1 -s 48000"
        ),
        variants={
            # The paper's way to take the command needs more than this budget: its wrong turns would dominate every row.
            "Branched": Variant(),
            "Command in each layer": Variant("--command layers"),
            "No motion": Variant("--no-history"),
            "Three cameras": Variant("--sides"),
            "Unbalanced": Variant("--balance none"),
            # These three do not start from town.h5, which has seen far more towns than either set has.
            _PERCEPTION_VARIANT: Variant("--weights perception"),
            "No pretraining": Variant("--weights none", _PERCEPTION_VARIANT),
            "A quarter of the data": Variant("--weights perception --lessons urban-quarter", _PERCEPTION_VARIANT),
        },
        demonstrations=("urban-small", "urban-quarter"),
        suite="traffic",
        route_count=28,
        columns=("Wrong turns", "Road departures", "Collisions", "Stalls"),
    ),
}
