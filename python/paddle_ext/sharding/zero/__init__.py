"""`shard_parameters=True`, or ZeRO stage 3: weights are stored in pieces along the data axis.

It is the last pass, so fusion, the partitioner and recompute all see ordinary weights.

    storage.py   how each weight is cut, and which weights make a layer
    visits.py    the stretches of a program that need a layer's weights
    derived.py   keeps the casts and transposes of weights from outliving their visit
    rewrite.py   the pass, which gathers the weights for each visit and scatters their gradients
"""

from .rewrite import Gathering, Piece
from .storage import layers_of, stored_sharding

__all__ = ["Gathering", "Piece", "layers_of", "stored_sharding"]
