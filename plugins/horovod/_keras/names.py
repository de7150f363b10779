"""Telling the numbers that Keras adds to names, as in dense_4, from those that users write."""

import re
import sys

from horovod.common.matching import subclasses


def _numbered_classes() -> set[str]:
    """Keras names an unnamed layer, metric or optimizer after its class."""
    names: set[str] = set()
    for keras in filter(None, map(sys.modules.get, ("keras", "tf_keras"))):
        for base in (keras.layers.Layer, keras.metrics.Metric, keras.optimizers.Optimizer):
            names.update(cls.__name__.lower().replace("_", "") for cls in subclasses(base))
    return names


def without_keras_number(name: str) -> str:
    stem = re.sub(r"(_\d+)+$", "", name)
    is_automatic = stem != name and stem.lower().replace("_", "") in _numbered_classes()
    return stem if is_automatic else name


def without_keras_numbers(text: str) -> str:
    """For names that are joined by underscores, such as val_dense_4_auc_1."""
    classes, kept = _numbered_classes(), list[str]()
    for word in text.split("_"):
        if not (word.isdigit() and any("".join(kept[i:]) in classes for i in range(len(kept)))):
            kept.append(word)
    return "_".join(kept)
