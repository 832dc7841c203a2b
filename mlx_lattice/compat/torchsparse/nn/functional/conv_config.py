"""The settings that choose a strided convolution's window and output rows."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

__all__ = [
    "ConvConfig",
    "Dataflow",
    "clear_global_conv_config",
    "get_default_conv_config",
    "get_global_conv_config",
    "set_global_conv_config",
]

KMAP_MODES = ("hashmap_on_the_fly", "hashmap")
DOWNSAMPLE_MODES = ("spconv", "minkowski")


class Dataflow(Enum):
    """Accepted, with no effect on results."""

    ImplicitGEMM = 0
    GatherScatter = 1
    FetchOnDemand = 2


@dataclass
class ConvConfig:
    """How strided convolutions link rows. Other attributes may be set, and have no effect.

    Attributes:
        kmap_mode: With ``hashmap_on_the_fly`` the window starts at ``-padding``, and the output is
            every cell whose window holds an input. With ``hashmap`` the window is centred, and
            the output is the input rounded down if the stride is 1 or the size on every axis.
        downsample_mode: ``minkowski`` makes ``hashmap`` mode always round down.
    """

    kmap_mode: str = "hashmap_on_the_fly"
    downsample_mode: str = "spconv"

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def get(self, name: str, default: Any = None) -> Any:
        """A setting, as from a dict."""
        return getattr(self, name, default)


class _Global:
    config: ConvConfig | None = None
    default = ConvConfig()


def get_default_conv_config(conv_mode: Any = None, training: bool = False) -> ConvConfig:
    """The settings of layers that have none, if there are no global ones.

    As in TorchSparse, it is the same object each time, so a change to it reaches those layers.

    Args:
        conv_mode: Has no effect.
        training: Has no effect.
    """
    return _Global.default


def get_global_conv_config() -> ConvConfig | None:
    """The settings of layers that have none of their own."""
    return _Global.config


def set_global_conv_config(conv_config: ConvConfig | None) -> None:
    """Give settings to all layers that have none of their own.

    Args:
        conv_config: The settings, or None for the defaults.
    """
    _Global.config = conv_config


def clear_global_conv_config() -> None:
    """Return to the default settings."""
    _Global.config, _Global.default = None, ConvConfig()
