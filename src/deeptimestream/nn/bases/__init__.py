"""The base models, as `settings.BASE_CLASSES` lists them. None imports the time stream."""

from collections.abc import Callable
from pkgutil import resolve_name

from torch import nn

from deeptimestream.nn.inputs import Sizes
from deeptimestream.settings import BASE_CLASSES

BASES: dict[str, Callable[[Sizes], nn.Module]] = {
    name: resolve_name(f"{__name__}.{where}") for name, where in BASE_CLASSES.items()
}
