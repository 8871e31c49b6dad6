"""The base models. They know nothing of time, and never import the stream."""

from collections.abc import Callable

from torch import nn

from deeptimestream.nn.bases.dien import DIEN
from deeptimestream.nn.bases.din import DIN
from deeptimestream.nn.bases.dnn import DNN
from deeptimestream.nn.bases.pnn import PNN
from deeptimestream.nn.bases.wide_deep import WideDeep
from deeptimestream.nn.inputs import Sizes

BASES: dict[str, Callable[[Sizes], nn.Module]] = {
    "dnn": DNN,
    "wide-deep": WideDeep,
    "pnn": PNN,
    "din": DIN,
    "dien": DIEN,
}
