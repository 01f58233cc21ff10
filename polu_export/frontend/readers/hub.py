"""Published models of timm and transformers, by name or in a local folder."""

import json
import math
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from polu_export.data.class_names import Classes, classes_from
from polu_export.errors import PoluError, explained
from polu_export.frontend.facts import Facts
from polu_export.frontend.hints import HUB, Hints
from polu_export.frontend.networks.of_torch import TorchNetwork
from polu_export.frontend.readers.published import learn_preprocessing
from polu_export.frontend.source import Source, limit_weights
from polu_export.package.manifest import Origin

_CONFIGURATION = ["config.json", "preprocessor_config.json", "processor_config.json"]


def read(name: str, hints: Hints) -> Source:
    """Only the `hf:` prefix reaches the network. No Python file is fetched or run."""
    _hide_broken_torchvision()
    folder, origin = _download(name) if name.startswith(HUB) else (Path(name), Origin())
    with explained(f"cannot load {name}"), torch.random.fork_rng([]):
        config = json.loads((folder / "config.json").read_text("utf-8-sig"))
        # Once transformers has saved a timm model, its weights and its classes are in that form.
        is_timm = "architecture" in config and "model_type" not in config
        module, facts = (_from_timm if is_timm else _from_transformers)(folder, hints)
    limit_weights(tensor.shape for tensor in module.parameters())
    return Source(TorchNetwork(module, any_size=True), facts, origin)


def _hide_broken_torchvision() -> None:
    """One that was built for another torch would break transformers, which can do without it."""
    try:
        import_module("torchvision")
    except (RuntimeError, AttributeError, OSError):
        sys.modules.update(dict.fromkeys(["torchvision", "timm"]))  # type: ignore[arg-type]
    except ImportError:
        pass


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        missing = f"published models need {error.name or name}, which does not import"
        also = ", with a torchvision that was built for this torch" * (name == "timm")
        raise PoluError(f"{missing}: install polu-export[hub]{also}") from None


def _download(name: str) -> tuple[Path, Origin]:
    repository, _, revision = name.removeprefix(HUB).partition("@")
    fetch = _library("huggingface_hub").snapshot_download
    with explained(f"cannot download {name}"):
        patterns = [*_CONFIGURATION, "model*.safetensors*"]
        folder = Path(fetch(repository, revision=revision or None, allow_patterns=patterns))
        if not any(folder.glob("*.safetensors")):  # Both libraries read these as weights only.
            fetch(repository, revision=folder.name, allow_patterns="pytorch_model*.bin*")
    return folder, Origin(repository=repository, revision=folder.name)


def _from_timm(folder: Path, hints: Hints) -> tuple[Any, Facts]:
    timm = _library("timm")
    network = timm.create_model(f"local-dir:{folder}", pretrained=True).float().eval()
    facts = _timms_preprocessing(network, hints)
    if not network.num_classes:
        return network, replace(facts, task="features")
    classes = _timms_classes(network.pretrained_cfg)
    if not classes and (subset := timm.data.infer_imagenet_subset(network)):
        info = timm.data.ImageNetInfo(subset)
        ids = tuple(info.label_names())
        classes = Classes(tuple(map(info.label_name_to_description, ids)), ids)
    return network, replace(facts, classes=classes)


def _timms_classes(config: dict[str, Any]) -> Classes | None:
    if not config.get("label_names"):
        return None
    classes = classes_from(config["label_names"], "its label_names")
    described = config.get("label_descriptions")
    if isinstance(described, dict) and set(classes.names) <= described.keys():
        return Classes(tuple(described[name] for name in classes.names), classes.names)
    return classes


def _timms_preprocessing(network: Any, hints: Hints) -> Facts:
    timm = _library("timm")
    config = timm.data.resolve_model_data_config(network)
    process, (channels, *size) = timm.data.create_transform(**config), config["input_size"]
    return learn_preprocessing(
        lambda image: process(image.convert("L") if channels == 1 else image).numpy(),
        [math.floor(min(size) / (config["crop_pct"] or 0.875))],
        hints,
    )


def _from_transformers(folder: Path, hints: Hints) -> tuple[Any, Facts]:
    library = _library("transformers")
    local = {"local_files_only": True, "trust_remote_code": False}
    config = library.AutoConfig.from_pretrained(folder, **local)
    kind = next(iter(config.architectures or ()), "")
    if wraps_timm := config.model_type == "timm_wrapper":
        _library("timm")
    # The class that was saved, since a family may have several with different heads.
    builder = getattr(library, kind) if hasattr(library, kind) else library.AutoModel
    network, loaded = builder.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **local
    )
    if missing := sorted(loaded["missing_keys"]):
        raise ValueError(f"its weights lack {missing[0]}, which would be random")
    if network.main_input_name != "pixel_values":
        raise ValueError(f"{kind or config.model_type} takes no pictures")
    network, facts = network.eval(), Facts()
    if wraps_timm:
        facts = _timms_preprocessing(network.timm_model, hints)
    elif any((folder / name).exists() for name in _CONFIGURATION[1:]):
        automatic = _library("transformers.models.auto.image_processing_auto").AutoImageProcessor
        processor = automatic.from_pretrained(folder, **local)
        sizes = [side for side in dict(processor.size).values() if side]
        shares = (1, getattr(processor, "crop_pct", None) or 1, 0.875)
        mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"
        options = {"return_tensors": "pt"} | ({"do_convert_rgb": False} if mode == "L" else {})
        facts = learn_preprocessing(
            lambda image: processor(image.convert(mode), **options)["pixel_values"][0].numpy(),
            [int(side / share) for side in sizes for share in shares],
            hints,
        )
    if "ForImageClassification" not in kind:
        plain = not kind or kind.endswith("Model")
        return network, replace(
            facts, task="features", output_key="last_hidden_state" if plain else None
        )
    if config.problem_type == "regression":
        return network, replace(facts, task="features")
    names = tuple(config.id2label[i] for i in range(config.num_labels))
    classes = _timms_classes(config.to_dict()) if wraps_timm else None
    several = config.problem_type == "multi_label_classification"
    facts = replace(facts, task="multi-label" if several else None)
    return network, replace(facts, classes=classes or Classes(names))
