"""``MinkowskiFunctional``: the functions of ``torch.nn.functional``, of a tensor's features."""

from collections.abc import Callable
from typing import Any

from torch.nn import functional

_OF_ROWS = (
    "alpha_dropout batch_norm celu dropout elu gelu glu gumbel_softmax hardshrink hardsigmoid "
    "hardswish hardtanh leaky_relu linear log_softmax logsigmoid mish normalize prelu relu relu6 "
    "rrelu selu sigmoid silu softmax softmin softplus softshrink softsign tanh tanhshrink "
    "threshold "
)
_LOSSES = (
    "binary_cross_entropy binary_cross_entropy_with_logits cross_entropy hinge_embedding_loss "
    "kl_div l1_loss mse_loss multi_margin_loss multilabel_margin_loss "
    "multilabel_soft_margin_loss nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss "
)


def _of_features(name: str, *, keeps_rows: bool) -> Callable[..., Any]:
    def function(input: Any, *args: Any, **kwargs: Any) -> Any:
        result = getattr(functional, name)(input.F, *args, **kwargs)
        return input.replace_feature(result) if keeps_rows else result

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"``torch.nn.functional.{name}`` of the features."
    return function


_FUNCTIONS = {name: _of_features(name, keeps_rows=True) for name in _OF_ROWS.split()}
_FUNCTIONS |= {name: _of_features(name, keeps_rows=False) for name in _LOSSES.split()}
globals().update(_FUNCTIONS)
__all__ = list(_FUNCTIONS)
