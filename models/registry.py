"""The built-in models and their hyperparameters. The web process imports it, so no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import MotionboardError, Refusal, format_list
from motionboard.evaluator.multi_person import MULTI_PERSON
from motionboard.evaluator.multi_person.protocols import SOMOF, SOMOF_RC
from motionboard.evaluator.protocol import Protocol
from motionboard.evaluator.registry import describe_incompatibility, find_compatible_protocol
from motionboard.evaluator.single_person.protocols import H36M_256
from motionboard.evaluator.stochastic.presets import HUMANEVA
from motionboard.models.baselines import (
    belfusion_hyperparameters,
    divsamp_hyperparameters,
    dlow_hyperparameters,
    gsps_hyperparameters,
    humanmac_hyperparameters,
    single_person_hyperparameters,
    sld_hyperparameters,
    stars_hyperparameters,
)
from motionboard.models.settings import SETTINGS, Hyperparameters


@dataclass(frozen=True)
class ModelSpec:
    name: str
    summary: str
    network: str | None = None
    """`module:Class` in `models/baselines`, or None for a model without weights."""
    hyperparameters_by_protocol: Mapping[Protocol, Hyperparameters] = field(default_factory=dict)
    """The defaults for each supported protocol. All have the same keys."""
    any_skeleton: bool = False
    """Whether the network adapts to any skeleton and window lengths of its protocols' families."""

    @property
    def protocols(self) -> list[Protocol]:
        return list(self.hyperparameters_by_protocol)

    @property
    def default_hyperparameters(self) -> Hyperparameters:
        """The defaults for the model's first protocol."""
        return next(iter(self.hyperparameters_by_protocol.values()), {})

    @property
    def hyperparameters_by_key(self) -> dict[str, Hyperparameters]:
        return {p.key: values for p, values in self.hyperparameters_by_protocol.items()}

    def supports_family(self, protocol: Protocol) -> bool:
        return any(other.family == protocol.family for other in self.protocols)

    def find_network_protocol(self, protocol: Protocol) -> Protocol | None:
        """Return the protocol to build the network with for `protocol`, or None if unsupported."""
        if self.any_skeleton:
            return protocol if self.supports_family(protocol) else None
        compatible = find_compatible_protocol(protocol)
        return compatible if compatible in self.hyperparameters_by_protocol else None

    def explain_incompatibility(self, benchmark: Benchmark) -> str | None:
        """Return why the model cannot be trained on `benchmark`, or None if it can."""
        protocol = benchmark.protocol
        if self.find_network_protocol(protocol):
            return None
        names = format_list(list_compatible_models(protocol), max_items=30) or "none with weights"
        if self.supports_family(protocol):
            return (
                f"{self.name} cannot be trained or run on {benchmark.name}. "
                f"{describe_incompatibility(protocol, self.protocols)} Models for it: {names}."
            )
        families = " or ".join(dict.fromkeys(other.name for other in self.protocols))
        return (
            f"{self.name} is for the {families} protocol, and {benchmark.name} "
            f"has the {protocol.name} one. Models for it: {names}."
        )

    def get_hyperparameters(self, benchmark: Benchmark) -> Hyperparameters:
        """Return the defaults for `benchmark`, or an empty dict if it is unsupported."""
        protocol = self.find_network_protocol(benchmark.protocol)
        return self.merge_hyperparameters({}, protocol) if protocol else {}

    def merge_hyperparameters(
        self, overrides: Mapping[str, object], protocol: Protocol | None = None
    ) -> Hyperparameters:
        """Apply `overrides` to the defaults of `protocol`, or else of its family's first one."""
        defaults = self.default_hyperparameters
        if protocol:
            first = next(other for other in self.protocols if other.family == protocol.family)
            by_protocol = self.hyperparameters_by_protocol
            defaults = by_protocol.get(protocol, by_protocol[first])
        return defaults | self.parse_overrides(overrides)

    def parse_overrides(self, overrides: Mapping[str, object]) -> Hyperparameters:
        if self.network is None:
            raise MotionboardError(f"{self.name} has no weights, so there is nothing to train.")
        if unknown := [name for name in overrides if name not in self.default_hyperparameters]:
            raise MotionboardError(
                f"{self.name} has no setting {format_list(f'{name!r:.40}' for name in unknown)}. "
                f"Its settings: {format_list(self.default_hyperparameters, max_items=20)}."
            )
        return {key: SETTINGS[key].parse_value(key, value) for key, value in overrides.items()}


# Appendix F of the MI-Motion paper; the rest is from its released code.
_PAPER: Hyperparameters = {
    "epochs": 50,
    "batch_size": 32,
    "learning_rate": 3e-4,
    "dropout": 0.2,
    "mixed_precision": 1,
}
_SOCIAL = _PAPER | {"pose_loss_weight": 0.1}
# Tuned on a validation split. The number of steps does not depend on the size of the dataset.
_TANDEM: Hyperparameters = {
    "epochs": 50,
    "windows_per_epoch": 3840,
    "batch_size": 32,
    "learning_rate": 8e-3,
    "liveliness_weight": 3,
}
# SoMoF has only 221 training windows.
_SOMOF_TANDEM = dict.fromkeys(
    (SOMOF, SOMOF_RC), _TANDEM | {"epochs": 20, "windows_per_epoch": 1280}
)
_SINGLE_PERSON_TANDEM = _TANDEM | {
    "windows_per_epoch": 11_520,
    "batch_size": 64,
    "learning_rate": 5e-3,
    "liveliness_weight": 0,
}
_STOCHASTIC_TANDEM: Hyperparameters = {
    "epochs": 50,
    "windows_per_epoch": 1024,
    "batch_size": 32,
    "learning_rate": 8e-3,
    "dropout": 0.1,
    "reconstruction_weight": 1,
    "multimodal_weight": 1,
    "diversity_weight": 0.3,
}

MODELS = {
    model.name: model
    for model in (
        ModelSpec("zero-velocity", "Stands still in the last observed pose"),
        ModelSpec("constant-velocity", "Repeats the last observed step"),
        ModelSpec(
            "tandem",
            "Motionboard's own: small and fast, for any skeleton, and the same wherever a scene is "
            "placed or turned",
            "tandem:Tandem",
            {MULTI_PERSON: _TANDEM, H36M_256: _SINGLE_PERSON_TANDEM} | _SOMOF_TANDEM,
            any_skeleton=True,
        ),
        ModelSpec(
            "tandem.stochastic",
            "Motionboard's own for 50 futures: tandem's blocks and 50 queries, for any skeleton",
            "tandem_stochastic:StochasticTandem",
            {HUMANEVA: _STOCHASTIC_TANDEM},
            any_skeleton=True,
        ),
        ModelSpec(
            "hri",
            "History Repeats Itself (Mao et al., 2020): motion attention, one person at a time",
            "hri:HRI",
            {MULTI_PERSON: _PAPER | {"dropout": 0.3, "gradient_clip": 10_000}},
        ),
        ModelSpec(
            "mrt",
            "Multi-Range Transformers (Wang et al., 2021), trained with a discriminator",
            "mrt:MRT",
            {
                MULTI_PERSON: _PAPER
                | {"adversarial_weight": 5e-4, "discriminator_learning_rate": 5e-4}
            },
        ),
        ModelSpec(
            "tbiformer",
            "TBIFormer (Peng et al., 2023): attention between the body parts of all persons",
            "tbiformer:TBIFormer",
            {MULTI_PERSON: _PAPER},
        ),
        ModelSpec(
            "socialtgcn",
            "SocialTGCN (Peng et al., 2023) as its code was released",
            "socialtgcn:SocialTGCN",
            {MULTI_PERSON: _SOCIAL},
        ),
        ModelSpec(
            "socialtgcn.paper",
            "SocialTGCN as its paper describes it",
            "socialtgcn_paper:PaperSocialTGCN",
            {MULTI_PERSON: _SOCIAL},
        ),
        ModelSpec(
            "socialtgcn.paper-no-pose-loss",
            "socialtgcn.paper trained without the pose loss",
            "socialtgcn_paper:PaperSocialTGCN",
            {MULTI_PERSON: _SOCIAL | {"pose_loss_weight": 0}},
        ),
        ModelSpec(
            "socialtgcn.paper-no-social",
            "socialtgcn.paper without the social encoder",
            "socialtgcn_paper:UnsocialTGCN",
            {MULTI_PERSON: _SOCIAL},
        ),
        ModelSpec(
            "simlpe",
            "siMLPe (Guo et al., 2023): linear layers along time, for one person",
            "simlpe:SiMLPe",
            single_person_hyperparameters.SIMLPE,
        ),
        ModelSpec(
            "hisrep",
            "History Repeats Itself (Mao et al., 2020) as its authors trained it, for one person",
            "hisrep:HisRep",
            single_person_hyperparameters.HISREP,
        ),
        ModelSpec(
            "learntrajdep",
            "Learning Trajectory Dependencies (Mao et al., 2019): a graph network on the DCT",
            "learntrajdep:LearnTrajDep",
            single_person_hyperparameters.LEARNTRAJDEP,
        ),
        ModelSpec(
            "learntrajdep.short",
            "The short-term learntrajdep, which predicts 10 frames and is run three times",
            "learntrajdep:ShortLearnTrajDep",
            single_person_hyperparameters.LEARNTRAJDEP,
        ),
        ModelSpec(
            "sld",
            "Semantic Latent Directions (Xu et al., 2024): 50 futures that can be steered. A batch "
            "takes 6.5 GB, so on a CPU choose sld.small",
            "sld:SLD",
            sld_hyperparameters.PUBLISHED,
        ),
        ModelSpec(
            "sld.small",
            "A narrow sld that trains in minutes on a CPU",
            "sld:SmallSLD",
            sld_hyperparameters.SMALL,
        ),
        ModelSpec(
            "sld.mlp",
            "sld with an MLP in place of its orthonormal directions",
            "sld_ablations:MlpSLD",
            sld_hyperparameters.PUBLISHED,
        ),
        ModelSpec(
            "sld.pca",
            "sld along the principal axes of an autoencoder's codes",
            "sld_ablations:PcaSLD",
            sld_hyperparameters.PCA,
        ),
        ModelSpec(
            "dlow",
            "DLow (Yuan and Kitani, 2020): a recurrent VAE, and 50 maps of one noise vector",
            "dlow:DLow",
            dlow_hyperparameters.PUBLISHED,
        ),
        ModelSpec(
            "dlow.small",
            "A narrow dlow that trains in minutes on a CPU",
            "dlow:SmallDLow",
            dlow_hyperparameters.SMALL,
        ),
        ModelSpec(
            "divsamp",
            "DivSamp (Dang et al., 2022): a graph VAE, sampled through random blends of 40 bases",
            "divsamp:DivSamp",
            divsamp_hyperparameters.PUBLISHED,
        ),
        ModelSpec(
            "divsamp.small",
            "A narrow divsamp that trains in minutes on a CPU",
            "divsamp:SmallDivSamp",
            divsamp_hyperparameters.SMALL,
        ),
        ModelSpec(
            "stars",
            "Spatial-Temporal Anchor-based Sampling (Xu et al., 2022): a future for each pair of "
            "learned anchors",
            "stars:STARS",
            stars_hyperparameters.PUBLISHED,
        ),
        ModelSpec(
            "stars.small",
            "A narrow stars that trains in minutes on a CPU",
            "stars:SmallSTARS",
            stars_hyperparameters.SMALL,
        ),
        ModelSpec(
            "gsps",
            "Generating Smooth Pose Sequences (Mao et al., 2021): the legs, then the upper body",
            "gsps:GSPS",
            gsps_hyperparameters.PUBLISHED,
        ),
        ModelSpec(
            "gsps.small",
            "A narrow gsps that trains in minutes on a CPU",
            "gsps:SmallGSPS",
            gsps_hyperparameters.SMALL,
        ),
        ModelSpec(
            "belfusion",
            "BeLFusion (Barquero et al., 2023): diffusion among codes of behaviour",
            "belfusion:BeLFusion",
            belfusion_hyperparameters.PUBLISHED,
        ),
        ModelSpec(
            "belfusion.small",
            "A narrow belfusion that trains in minutes on a CPU",
            "belfusion:SmallBeLFusion",
            belfusion_hyperparameters.SMALL,
        ),
        ModelSpec(
            "humanmac",
            "HumanMAC (Chen et al., 2023): a diffusion transformer that completes the motion. A "
            "window takes many seconds on a CPU, so there choose humanmac.small",
            "humanmac:HumanMAC",
            humanmac_hyperparameters.PUBLISHED,
        ),
        ModelSpec(
            "humanmac.small",
            "A narrow humanmac of 10 sampling steps that trains in minutes on a CPU",
            "humanmac:SmallHumanMAC",
            humanmac_hyperparameters.SMALL,
        ),
    )
}
TRAINABLE_MODELS = {name: model for name, model in MODELS.items() if model.network}


def list_compatible_models(protocol: Protocol) -> list[str]:
    """Return the names of the trainable models that support `protocol`."""
    return [
        name for name, model in TRAINABLE_MODELS.items() if model.find_network_protocol(protocol)
    ]


def check_runnable(protocol: Protocol, file_format: str | None) -> None:
    """Refuse a weights file before reading it if no built-in architecture supports `protocol`."""
    if file_format != "onnx" and not list_compatible_models(protocol):
        published = (other for model in TRAINABLE_MODELS.values() for other in model.protocols)
        raise Refusal(
            "A file of weights must be of a built-in model, and none can run on this benchmark. "
            f"{describe_incompatibility(protocol, published)} Write your model out with "
            'motionboard.export_onnx(module, path, inputs="inputs.npz"), which takes any skeleton.'
        )


def get_model(name: str) -> ModelSpec:
    if name not in MODELS:
        raise MotionboardError(
            f"There is no model {name!r:.60}. Models: {format_list(MODELS, max_items=30)}."
        )
    return MODELS[name]
