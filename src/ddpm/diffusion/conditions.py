"""What the network is told beside x and t. Conditions are arrays by name, which most code passes on untouched."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import tensorflow as tf

from ddpm.config import Config

Conditions: TypeAlias = Mapping[str, Any]
"""Each array has one entry for each example."""

# For each condition, the value that tells the network nothing.
BLANKS = {"labels": -1}


def blank(config: Config, x: tf.Tensor) -> Conditions:
    """Every condition that such a model takes, saying nothing, for the batch `x`."""
    return {"labels": tf.fill(tf.shape(x)[:1], BLANKS["labels"])} if config.model.conditional else {}


def dropped(conditions: Conditions, where: tf.Tensor) -> Conditions:
    """Blank for the examples where `where` is true, as classifier-free guidance needs."""
    return {name: tf.where(where, BLANKS[name], values) for name, values in conditions.items()}
