"""The built-in backbones. To add one, subclass Backbone in a new file and list it here."""

from typing import Any

from steps_py.core.errors import SenoneError, format_suggestion
from steps_py.models.backbones.base import Backbone, InputLayout
from steps_py.models.backbones.cnn import Cnn
from steps_py.models.backbones.tdnn import Tdnn, TdnnEnsemble
from steps_py.models.manifest_schema import TaggedUnion

BACKBONES: dict[str, type[Backbone]] = {
    backbone.kind: backbone for backbone in (Cnn, Tdnn, TdnnEnsemble)
}


def create_backbone(layout: InputLayout, kind: str, **options: Any) -> Backbone:
    """Return a new built-in backbone. `options` override its constructor's defaults."""
    if kind not in BACKBONES:
        raise SenoneError(f"unknown backbone '{kind}'; {format_suggestion(kind, BACKBONES)}")
    return BACKBONES[kind](layout, **options)


def make_backbone_schema() -> TaggedUnion:
    """Return the schema of a built-in backbone's description in model.json."""
    return TaggedUnion({kind: backbone.option_schema for kind, backbone in BACKBONES.items()})
